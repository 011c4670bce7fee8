"""A model's tokenizer and chat template, read from a folder or from the hub."""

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
    folder: str
    tokenizer: "Tokenizer"
    templates: Mapping[str, str]
    special_tokens: Mapping[str, Any]
    stop_ids: frozenset[int]
    model_type: str | None

    @property
    def template(self) -> str | None:
        return self.templates.get("tool_use") or self.templates.get("default")

    @property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]


def files_in(folder: str, trust_remote_code: bool) -> ModelFiles:
    """One copy serves an engine's restarts and a model's adapters, until a file changes."""
    version = frozenset((path.name, path.stat().st_mtime_ns) for path in Path(folder).glob("*") if path.is_file())
    return _files_at(folder, version, trust_remote_code)


@lru_cache(maxsize=2)
def _files_at(folder: str, version: object, trust_remote_code: bool) -> ModelFiles:
    return load_files(folder, trust_remote_code)


def load_files(source: str, trust_remote_code: bool) -> ModelFiles:
    """Blocks for a second or more."""
    import transformers
    from transformers.utils.hub import cached_file

    def find(name: str) -> str | None:
        return cached_file(source, name, _raise_exceptions_for_missing_entries=False)

    def read(name: str) -> dict[str, Any]:
        return dict(json.loads(Path(path).read_bytes())) if (path := find(name)) else {}

    try:
        # The automatic class imports torch wherever that is installed, which costs seconds and 250 MB.
        loader: Any = transformers.PreTrainedTokenizerFast if find("tokenizer.json") else transformers.AutoTokenizer
        wrapper = loader.from_pretrained(source, trust_remote_code=trust_remote_code)
        tokenizer = wrapper.backend_tokenizer
        config, generation = read("config.json"), read("generation_config.json")
        folder = Path(find("tokenizer_config.json") or source)
    except Exception as error:
        # transformers raises many kinds, with many lines of advice.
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
