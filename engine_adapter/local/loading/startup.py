"""From options to an engine that is ready to serve. Any error becomes one line that names the cause."""

import logging
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from engine_adapter.errors import EngineError
from engine_adapter.local.cache.pages import PAGE_TOKENS, Ids, pages_for
from engine_adapter.local.constraints.vocabulary import ModelVocabulary
from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.drafters.grammar_drafter import GrammarDrafter
from engine_adapter.local.drafters.lookup_drafter import LookupDrafter
from engine_adapter.local.drafters.model_drafter import ModelDrafter
from engine_adapter.local.drafters.mtp_drafter import MtpDrafter
from engine_adapter.local.drafters.outline_drafter import OutlineDrafter
from engine_adapter.local.engine import Engine
from engine_adapter.local.error_text import first_line
from engine_adapter.local.http.protocol import LoadedModel
from engine_adapter.local.loading.cache_size import cache_memory, divide_budget
from engine_adapter.local.loading.checkpoint import locate
from engine_adapter.local.loading.choose_runner import load_runners
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.runners.base import Runner
from engine_adapter.local.runners.paged import self_test

log = logging.getLogger(__name__)

SAMPLING_DEFAULT_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def start(options: EngineOptions, folder: Path) -> tuple[Engine, LoadedModel]:
    draft_folder = locate(options.draft_model) if options.draft_model and options.draft_tokens else None
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        return _start(options, folder, draft_folder)
    except EngineError:
        raise
    except Exception as error:  # Loading runs much code that is not ours, and it raises all kinds.
        raise EngineError(500, f"Cannot load {options.model}: {_cause(error)}") from error


def _start(options: EngineOptions, folder: Path, draft_folder: Path | None) -> tuple[Engine, LoadedModel]:
    tokenizer = _tokenizer(folder, options)
    tokens = self_test.sample_tokens(tokenizer.encode(self_test.TEXT))
    runner, mtp = load_runners(folder, options, tokens, mtp=True)
    drafting = options.draft_tokens > 0 and runner.can_rewind
    if draft_folder and not drafting:
        raise ValueError("its cache cannot drop a rejected draft, so it cannot use --draft-model")
    draft_runner = _load_draft_model(draft_folder, options, tokenizer, tokens) if draft_folder else None

    runners = [each for each in (runner, mtp, draft_runner) if each]
    pages, streams, context_length = _size_cache(options, runners)
    for each in runners:
        each.allocate(pages, options.max_batch, streams)
        each.warm_up()

    vocabulary = ModelVocabulary(tokenizer.backend_tokenizer, runner.vocab_size)
    drafters: list[Drafter] = [OutlineDrafter(vocabulary), GrammarDrafter(), LookupDrafter()] if drafting else []
    if draft_runner:
        drafters.append(ModelDrafter(draft_runner, pages, runner))
    if mtp:
        drafters.append(MtpDrafter(mtp))
    log.info(
        "Loaded %s on %s with the %s runner: context %d, cache %d tokens, drafters: %s.",
        *(options.model, runner.device, "paged" if runner.paged else "general", context_length, pages * PAGE_TOKENS),
        ", ".join(drafter.name for drafter in drafters) or "none",
    )
    generation = _generation_config(folder, options)
    model = LoadedModel(
        options.model,
        folder,
        vocabulary,
        context_length,
        _eos_ids(generation, tokenizer),
        _sampling_defaults(generation),
    )
    draft_tokens = min(options.draft_tokens, *(each.max_draft_tokens for each in runners))
    return Engine(runner, pages, options.max_batch, drafters, draft_tokens), model


def _tokenizer(folder: Path, options: EngineOptions) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("it has no tokenizer.json")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _load_draft_model(folder: Path, options: EngineOptions, tokenizer: Any, sample_tokens: Ids) -> Runner:
    ours, theirs = tokenizer.get_vocab(), _tokenizer(folder, options).get_vocab()
    # Models of one family may differ in a few added tokens.
    if sum(ours.get(token) == id for token, id in theirs.items()) < 0.99 * len(ours):
        raise ValueError(f"the draft model {options.draft_model} has another vocabulary")
    runner = load_runners(folder, options, sample_tokens, mtp=False).model
    if not runner.can_rewind:
        raise ValueError(f"the cache of the draft model {options.draft_model} cannot drop a rejected draft")
    return runner


def _size_cache(options: EngineOptions, runners: list[Runner]) -> tuple[int, int, int]:
    """The cache's pages and streams, and the context length. A context always fits, so a sequence can always finish."""
    limit = runners[0].context_length
    wanted = options.context_length or limit
    if wanted > limit:
        raise ValueError(f"--context-length is {wanted}, but the model's limit is {limit}")

    def size(pages: int, streams: int) -> int:
        return sum(runner.cache_bytes(pages, streams) for runner in runners)

    asked = pages_for(options.cache_tokens or 0)
    # Ask for the windows and states of a full batch, and for as many again to keep at resume points.
    max_streams = 2 * options.max_batch
    max_pages = asked or options.max_batch * pages_for(wanted)
    fitting, streams = divide_budget(cache_memory(runners[0].device), size, max_pages, max_streams)
    pages = asked or fitting
    if streams < options.max_batch and size(pages, streams) < size(pages, options.max_batch):
        log.info("Free memory holds the windows or states of %d streams at once.", streams)
    if pages * PAGE_TOKENS < (options.context_length or PAGE_TOKENS):
        raise ValueError(
            f"the cache has room for {pages * PAGE_TOKENS} tokens, which is less than a context of {wanted}"
        )
    if pages * PAGE_TOKENS < wanted and not options.cache_tokens:
        log.warning("Free memory holds a context of only %d tokens, of the model's %d.", pages * PAGE_TOKENS, wanted)
    return pages, streams, min(wanted, pages * PAGE_TOKENS)


def _generation_config(folder: Path, options: EngineOptions) -> Any:
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    return GenerationConfig.from_model_config(config)


def _eos_ids(generation: Any, tokenizer: Any) -> frozenset[int]:
    listed = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    return frozenset(id for id in (*listed, tokenizer.eos_token_id) if id is not None)


def _sampling_defaults(generation: Any) -> dict[str, float]:
    """As in transformers, a model that does not ask for sampling is decoded greedily."""
    stated = {name: value for name in SAMPLING_DEFAULT_NAMES if (value := getattr(generation, name)) is not None}
    if generation.do_sample is False:
        return stated | {"temperature": 0.0}
    return {"temperature": 1.0 if generation.do_sample else 0.0} | stated


def _cause(error: Exception) -> str:
    # The argument's name is not enough: the error for a kernel that cannot be fetched has it too.
    if "to allow custom code to be run" in str(error):
        return "it comes with code of its own. If you trust it, pass --trust-remote-code."
    return first_line(error)
