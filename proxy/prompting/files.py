"""A model's tokenizer and chat template, read from a folder or from the Hugging Face hub."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from proxy.errors import ApiError

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class ModelFiles:
    """What we use of a model's files."""

    folder: str
    tokenizer: "Tokenizer"
    templates: Mapping[str, str]
    """By name. A model with one template has it under `default`."""
    special_tokens: Mapping[str, Any]
    """Template variables, such as `bos_token`."""
    stop_ids: frozenset[int]
    model_type: str | None

    @property
    def template(self) -> str | None:
        return self.templates.get("tool_use") or self.templates.get("default")

    @property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]


def files_in(folder: str, trust_remote_code: bool) -> ModelFiles:
    """`load_files`, cached until a file changes. An engine's restarts and a model's LoRA adapters share one copy."""
    version = frozenset((path.name, path.stat().st_mtime_ns) for path in Path(folder).glob("*") if path.is_file())
    return _cached_files(folder, version, trust_remote_code)


@lru_cache(maxsize=2)
def _cached_files(folder: str, version: object, trust_remote_code: bool) -> ModelFiles:
    """`version` is only part of the cache's key."""
    return load_files(folder, trust_remote_code)


def load_files(source: str, trust_remote_code: bool) -> ModelFiles:
    """`source` is a folder or a Hugging Face id. This blocks for a second or more."""
    import transformers
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError

    def find(name: str) -> str | None:
        """The path of one of the model's files, downloaded if need be. None if the model has no such file."""
        if Path(source).is_dir():
            return str(path) if (path := Path(source, name)).is_file() else None
        try:
            return hf_hub_download(source, name)
        except EntryNotFoundError:
            return None
        except (HFValidationError, RepositoryNotFoundError) as error:
            advice = "A gated or private model needs HF_TOKEN."
            raise OSError(f"it is neither a folder nor a Hugging Face model that we can read. {advice}") from error

    def read(name: str) -> dict[str, Any]:
        return dict(json.loads(Path(path).read_bytes())) if (path := find(name)) else {}

    try:
        # `AutoTokenizer` imports torch if that is installed, which costs seconds and 250 MB.
        loader: Any = transformers.PreTrainedTokenizerFast if find("tokenizer.json") else transformers.AutoTokenizer
        wrapper = loader.from_pretrained(source, trust_remote_code=trust_remote_code)
        tokenizer = wrapper.backend_tokenizer
        config, generation = read("config.json"), read("generation_config.json")
        folder = Path(find("tokenizer_config.json") or source)
    except Exception as error:
        # transformers raises many kinds of exception, each with many lines of advice.
        cause = str(error).strip().partition("\n")[0]
        raise ApiError(500, f"Cannot load a tokenizer from {source}: {cause}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    template = wrapper.chat_template or {}
    stops = [wrapper.eos_token_id, generation.get("eos_token_id", config.get("eos_token_id"))]
    return ModelFiles(
        folder=str(folder if folder.is_dir() else folder.parent),
        tokenizer=tokenizer,
        templates={"default": template} if isinstance(template, str) else template,
        special_tokens=wrapper.special_tokens_map,
        stop_ids=frozenset(id for ids in stops for id in (ids if isinstance(ids, list) else [ids]) if id is not None),
        model_type=config.get("model_type"),
    )
