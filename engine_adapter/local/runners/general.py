"""Runs any causal model as transformers itself would: unchanged, on its own cache, one sequence at a time."""

import inspect
import sys
from array import array
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from engine_adapter.local.cache.pages import Ids, PageTable, last_resume_point
from engine_adapter.local.runners.base import Chunk, Runner, RunnerOutput, StepLimits, relative_error
from engine_adapter.local.runners.snapshots import Snapshots

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What models call their cache, as an argument and in their output."""
IN_CHUNKS = StepLimits(prefill_tokens=512, doubling_rows=4, max_rows=256)
"""The limits for a model that can add several tokens to its cache. Any other takes a whole prompt `AT_ONCE`."""
AT_ONCE = IN_CHUNKS._replace(prefill_tokens=sys.maxsize)


@dataclass(slots=True)
class SequenceCache:
    """One sequence's transformers cache, and the tokens that it holds."""

    tokens: Ids = field(default_factory=lambda: array("q"))
    cache: Any = None
    save_at: int = 0
    """The length at which the cache is copied for later requests."""


class GeneralRunner(Runner):
    """Calls the model's own `forward` for each chunk. It is slow, and is the reference for the paged runner."""

    paged = False

    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model, self._parameters = model, inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._parameters), "")
        self._rope_switch = _rope_switch_length(model.config.get_text_config(decoder=True))
        self._snapshots = Snapshots()
        # One token through the model shows the size of its logits and the kind of its cache.
        past = SequenceCache()
        self.vocab_size = len(self._extend(past, array("q", [0]), 1)[0])
        layers = getattr(past.cache, "layers", [])
        self.can_rewind = bool(layers) and all(type(layer) is DynamicLayer for layer in layers)
        self.limits = IN_CHUNKS if self.can_rewind else AT_ONCE
        stored = [getattr(layer, part, None) for layer in layers for part in ("keys", "values")]
        self.token_bytes = sum(tensor.nbytes for tensor in stored if tensor is not None)

    @torch.inference_mode()
    def warm_up(self) -> None:
        if not self.can_rewind and self._can_extend_copy():
            self.limits = IN_CHUNKS

    def resume(self, table: PageTable, tokens: Ids) -> None:
        if self.limits is IN_CHUNKS:
            table.computed, cache = self._snapshots.longest(table.salt, tokens)
            table.own_cache = SequenceCache(tokens[: table.computed], cache, last_resume_point(len(tokens)))

    def trim_saved_prefixes(self, tokens: int) -> None:
        self._snapshots.shrink(tokens * self.token_bytes // 2)  # Caches that grow by copying need room to do it.

    def run(self, chunks: list[Chunk]) -> RunnerOutput:
        return RunnerOutput(torch.cat([self._run(chunk) for chunk in chunks]))

    def _run(self, chunk: Chunk) -> Tensor:
        past = chunk.table.own_cache = chunk.table.own_cache or SequenceCache()
        if chunk.start < past.save_at < chunk.end:
            return torch.cat([self._run(part) for part in chunk.split(past.save_at)])
        # A draft that crosses LongRoPE's switch must not change the rows before it.
        if chunk.end - chunk.rows < self._rope_switch < chunk.end:
            return torch.cat([self._run(part) for part in chunk.split(self._rope_switch)])

        if (len(past.tokens) > self._rope_switch) != (chunk.end > self._rope_switch):
            past.cache = None  # The sequence has crossed LongRoPE's switch, so every position is computed again.
        elif chunk.start < len(past.tokens):
            past.cache.crop(chunk.start - len(past.tokens))
        del past.tokens[chunk.start :]
        logits = self._extend(past, chunk.tokens, chunk.rows)
        if chunk.end == past.save_at:
            self._snapshots.save(chunk.table.salt, past.tokens, past.cache)
        return logits

    def _extend(self, past: SequenceCache, tokens: Ids, rows: int) -> Tensor:
        """Add `tokens` to the cache, and return the logits of the last `rows` of them."""
        start = 0 if past.cache is None else len(past.tokens)  # With no cache, everything is read again.
        past.tokens += tokens
        offered = {
            "position_ids": torch.arange(start, len(past.tokens), device=self.device)[None],
            "logits_to_keep": max(rows, 1),
            "use_cache": True,
            self._cache_name: past.cache,
        }
        output = self._model(
            input_ids=torch.tensor([past.tokens[start:].tolist()], device=self.device),
            **{name: value for name, value in offered.items() if name in self._parameters},
        )
        past.cache = next((output[name] for name in CACHE_NAMES if name in output), None)
        logits: Tensor = output.logits[0]
        return logits[len(logits) - rows :]

    def _can_extend_copy(self) -> bool:
        """Whether a copy of the cache can take several tokens at once. Some models then lose their recurrent state."""
        tokens, past = array("q", range(10, 18)), SequenceCache()
        self._extend(past, tokens[:4], 0)
        if not hasattr(past.cache, "layers"):
            return False
        try:
            whole = self._extend(SequenceCache(), tokens, 4)
            if not relative_error(self._extend(deepcopy(past), tokens[4:], 4), whole) <= self.tolerance:
                return False
            # Rounding in 16 bits could hide a lost state, so fill the states with NaN and see that it comes out.
            states = [state for layer in past.cache.layers for state in getattr(layer, "recurrent_states", {}).values()]
            spoilt = [state.fill_(torch.nan) for state in states if state is not None]
            return not spoilt or bool(self._extend(past, tokens[4:], 4).isnan().all())
        except Exception:  # Other models refuse several tokens, each with an error of its own.
            return False


def _rope_switch_length(config: Any) -> int:
    """The length past which LongRoPE changes every position's angles, so that a cache from before it is useless."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == "longrope"]
    return int(kinds[0]["original_max_position_embeddings"]) if kinds else sys.maxsize
