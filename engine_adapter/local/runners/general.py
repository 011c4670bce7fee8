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

from engine_adapter.local.pages import Ids, Table, worth_saving
from engine_adapter.local.runners.runner import Chunk, Output, Pace, Runner, difference
from engine_adapter.local.runners.snapshots import Snapshots

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What models call their cache, as an argument and in their output."""
IN_CHUNKS = Pace(prefill_tokens=512, free_rows=4, most_rows=256)
AT_ONCE = IN_CHUNKS._replace(prefill_tokens=sys.maxsize)


@dataclass(slots=True)
class Past:
    tokens: Ids = field(default_factory=lambda: array("q"))
    cache: Any = None
    save_at: int = 0
    """The length at which the cache is copied for later requests."""


class GeneralRunner(Runner):
    paged = False

    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model, self._parameters = model, inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._parameters), "")
        self._switch, self._snapshots = _rope_switch(model.config.get_text_config(decoder=True)), Snapshots()
        past = Past()
        self.width = len(self._extend(past, array("q", [0]), 1)[0])
        layers = getattr(past.cache, "layers", [])
        self.rewinds = bool(layers) and all(type(layer) is DynamicLayer for layer in layers)
        self.pace = IN_CHUNKS if self.rewinds else AT_ONCE
        stored = [getattr(layer, part, None) for layer in layers for part in ("keys", "values")]
        self.token_bytes = sum(tensor.nbytes for tensor in stored if tensor is not None)

    @torch.inference_mode()
    def warm_up(self) -> None:
        if not self.rewinds and self._continues():
            self.pace = IN_CHUNKS

    def resume(self, table: Table, tokens: Ids) -> None:
        if self.pace is IN_CHUNKS:
            table.computed, cache = self._snapshots.longest(table.salt, tokens)
            table.state = Past(tokens[: table.computed], cache, worth_saving(len(tokens)))

    def keep_within(self, tokens: int) -> None:
        self._snapshots.shrink(tokens * self.token_bytes // 2)  # Caches that grow by copying need room to do it.

    def run(self, chunks: list[Chunk]) -> Output:
        return Output(torch.cat([self._run(chunk) for chunk in chunks]))

    def _run(self, chunk: Chunk) -> Tensor:
        past = chunk.table.state = chunk.table.state or Past()
        if chunk.start < past.save_at < chunk.end:
            return torch.cat([self._run(part) for part in chunk.split(past.save_at)])
        if chunk.end - chunk.rows < self._switch < chunk.end:  # A draft must not change the rows before the switch.
            return torch.cat([self._run(part) for part in chunk.split(self._switch)])

        if (len(past.tokens) > self._switch) != (chunk.end > self._switch):
            past.cache = None
        elif chunk.start < len(past.tokens):
            past.cache.crop(chunk.start - len(past.tokens))
        del past.tokens[chunk.start :]
        logits = self._extend(past, chunk.tokens, chunk.rows)
        if chunk.end == past.save_at:
            self._snapshots.save(chunk.table.salt, past.tokens, past.cache)
        return logits

    def _extend(self, past: Past, tokens: Ids, rows: int) -> Tensor:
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

    def _continues(self) -> bool:
        """Whether a copy of the cache takes several tokens at once. Some models then start their state afresh."""
        tokens, past = array("q", range(10, 18)), Past()
        self._extend(past, tokens[:4], 0)
        if not hasattr(past.cache, "layers"):
            return False
        try:
            whole = self._extend(Past(), tokens, 4)
            if not difference(self._extend(deepcopy(past), tokens[4:], 4), whole) <= self.tolerance:
                return False
            # Rounding in 16 bits could hide a lost state. A state of NaNs cannot be read without showing.
            states = [state for layer in past.cache.layers for state in getattr(layer, "recurrent_states", {}).values()]
            spoilt = [state.fill_(torch.nan) for state in states if state is not None]
            return not spoilt or bool(self._extend(past, tokens[4:], 4).isnan().all())
        except Exception:  # Others refuse, each in its own way.
            return False


def _rope_switch(config: Any) -> int:
    """Past this length LongRoPE turns every position by other angles, so a cache from the other side of it is void."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == "longrope"]
    return int(kinds[0]["original_max_position_embeddings"]) if kinds else sys.maxsize
