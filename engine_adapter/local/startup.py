"""From options to an engine that is ready to serve. Whatever goes wrong is one line that names the cause."""

import logging
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from engine_adapter.errors import EngineError
from engine_adapter.local.card import Card
from engine_adapter.local.checkpoint import first_line, locate
from engine_adapter.local.drafters.drafter import Drafter
from engine_adapter.local.drafters.forced import Forced
from engine_adapter.local.drafters.lookup import Lookup
from engine_adapter.local.drafters.mtp import Mtp
from engine_adapter.local.drafters.outlined import Outlined
from engine_adapter.local.drafters.small_model import SmallModel
from engine_adapter.local.engine import Engine
from engine_adapter.local.loading import load_runners
from engine_adapter.local.memory import cache_budget, divide
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.pages import PAGE, Ids, pages_for
from engine_adapter.local.runners import probe
from engine_adapter.local.runners.runner import Runner
from engine_adapter.local.vocabulary import Vocabulary

log = logging.getLogger(__name__)

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def start(options: EngineOptions, folder: Path) -> tuple[Engine, Card]:
    draft_folder = locate(options.draft_model) if options.draft_model and options.draft_tokens else None
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        return _start(options, folder, draft_folder)
    except EngineError:
        raise
    except Exception as error:  # Loading runs much code that is not ours, and it raises all kinds.
        raise EngineError(500, f"Cannot load {options.model}: {_cause(error)}") from error


def _start(options: EngineOptions, folder: Path, draft_folder: Path | None) -> tuple[Engine, Card]:
    tokenizer = _tokenizer(folder, options)
    tokens = probe.probe_tokens(tokenizer.encode(probe.TEXT))
    runner, mtp = load_runners(folder, options, tokens, mtp=True)
    drafting = options.draft_tokens > 0 and runner.rewinds
    if draft_folder and not drafting:
        raise ValueError("its cache cannot drop a rejected draft, so it cannot use --draft-model")
    small = _small_model(draft_folder, options, tokenizer, tokens) if draft_folder else None

    runners = [each for each in (runner, mtp, small) if each]
    pages, streams, context_length = _size_cache(options, runners)
    for each in runners:
        each.allocate(pages, options.max_batch, streams)
        each.warm_up()

    vocabulary = Vocabulary(tokenizer.backend_tokenizer, runner.width)
    drafters: list[Drafter] = [Outlined(vocabulary), Forced(), Lookup()] if drafting else []
    if small:
        drafters.append(SmallModel(small, pages, runner))
    if mtp:
        drafters.append(Mtp(mtp))
    log.info(
        "Loaded %s on %s with the %s runner: context %d, cache %d tokens, drafters: %s.",
        *(options.model, runner.device, "paged" if runner.paged else "general", context_length, pages * PAGE),
        ", ".join(drafter.name for drafter in drafters) or "none",
    )
    generation = _generation_config(folder, options)
    card = Card(
        options.model, folder, vocabulary, context_length, _eos_ids(generation, tokenizer), _defaults(generation)
    )
    draft_tokens = min(options.draft_tokens, *(each.longest_draft for each in runners))
    return Engine(runner, pages, options.max_batch, drafters, draft_tokens), card


def _tokenizer(folder: Path, options: EngineOptions) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("it has no tokenizer.json")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _small_model(folder: Path, options: EngineOptions, tokenizer: Any, probe_tokens: Ids) -> Runner:
    ours, theirs = tokenizer.get_vocab(), _tokenizer(folder, options).get_vocab()
    if sum(ours.get(token) == id for token, id in theirs.items()) < 0.99 * len(ours):
        raise ValueError(f"the draft model {options.draft_model} has another vocabulary")
    runner = load_runners(folder, options, probe_tokens, mtp=False).model
    if not runner.rewinds:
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
    # Windows and states for a full batch, and for as many checkpoints.
    most = asked or options.max_batch * pages_for(wanted), 2 * options.max_batch
    fitting, streams = divide(cache_budget(runners[0].device), size, *most)
    pages = asked or fitting
    if streams < options.max_batch and size(pages, streams) < size(pages, options.max_batch):
        log.info("Free memory holds the windows or states of %d streams at once.", streams)
    if pages * PAGE < (options.context_length or PAGE):
        raise ValueError(f"the cache has room for {pages * PAGE} tokens, which is less than a context of {wanted}")
    if pages * PAGE < wanted and not options.cache_tokens:
        log.warning("Free memory holds a context of only %d tokens, of the model's %d.", pages * PAGE, wanted)
    return pages, streams, min(wanted, pages * PAGE)


def _generation_config(folder: Path, options: EngineOptions) -> Any:
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    return GenerationConfig.from_model_config(config)


def _eos_ids(generation: Any, tokenizer: Any) -> frozenset[int]:
    listed = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    return frozenset(id for id in (*listed, tokenizer.eos_token_id) if id is not None)


def _defaults(generation: Any) -> dict[str, float]:
    """As in transformers, a model that does not ask for sampling is decoded greedily."""
    stated = {name: value for name in SAMPLING if (value := getattr(generation, name)) is not None}
    if generation.do_sample is False:
        return stated | {"temperature": 0.0}
    return {"temperature": 1.0 if generation.do_sample else 0.0} | stated


def _cause(error: Exception) -> str:
    if "to allow custom code to be run" in str(error):  # A kernel that cannot be fetched names the same argument.
        return "it comes with code of its own. If you trust it, pass --trust-remote-code."
    return first_line(error)
