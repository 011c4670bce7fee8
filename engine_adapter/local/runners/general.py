"""Runs any causal model as transformers itself would: unchanged, on its own cache, one sequence at a time."""

import inspect
import sys
from array import array
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from engine_adapter.local.pages import Ids, Table
from engine_adapter.local.runners.runner import Chunk, Output, Pace, Runner

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What models call their cache, as an argument and in their output."""


@dataclass(slots=True)
class Past:
    tokens: Ids = field(default_factory=lambda: array("q"))
    cache: Any = None


class GeneralRunner(Runner):
    paged = False

    @torch.inference_mode()
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model, self._parameters = model, inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._parameters), "")
        table = Table()
        self.width = len(self.run([Chunk(table, 0, array("q", [0]), 1)]).logits[0])
        layers = getattr(table.state.cache, "layers", [])
        # A recurrent state cannot go back, and some models cannot add several tokens to one.
        self.rewinds = bool(layers) and all(type(layer) is DynamicLayer for layer in layers)
        self.pace = Pace(prefill_tokens=512 if self.rewinds else sys.maxsize, free_rows=4, most_rows=256)
        stored = [getattr(layer, part, None) for layer in layers for part in ("keys", "values")]
        self.token_bytes = sum(tensor.nbytes for tensor in stored if tensor is not None)

    def run(self, chunks: list[Chunk]) -> Output:
        return Output(torch.cat([self._run(chunk) for chunk in chunks]))

    def _run(self, chunk: Chunk) -> Tensor:
        past = chunk.table.state = chunk.table.state or Past()
        if chunk.start < len(past.tokens):
            past.cache.crop(chunk.start - len(past.tokens))
        past.tokens[chunk.start :] = chunk.tokens
        start = 0 if past.cache is None else chunk.start  # A model with no cache reads everything again.
        offered = {
            "position_ids": torch.arange(start, chunk.end, device=self.device)[None],
            "logits_to_keep": max(chunk.rows, 1),
            "use_cache": True,
            self._cache_name: past.cache,
        }
        output = self._model(
            input_ids=torch.tensor([past.tokens[start:].tolist()], device=self.device),
            **{name: value for name, value in offered.items() if name in self._parameters},
        )
        past.cache = next((output[name] for name in CACHE_NAMES if name in output), None)
        logits: Tensor = output.logits[0]
        return logits[len(logits) - chunk.rows :]
