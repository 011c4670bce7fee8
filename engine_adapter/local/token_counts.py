"""How often each token occurs in a sequence, for the penalties. A long history is sent to the device only once."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from engine_adapter.local.cache.pages import Ids
from engine_adapter.local.runners.paged.batch import upload
from engine_adapter.local.sequence import Sequence

MAX_TAIL_TOKENS = 64
"""Up to this many recent tokens are sent with each step, since one copy for all rows is cheaper than one for each."""


class TokenCounts:
    """Keeps each sequence's counts on the device, for as long as the sequence lives."""

    def __init__(self, *, with_prompt: bool) -> None:
        self._with_prompt = with_prompt
        self._counts: WeakKeyDictionary[Sequence, tuple[Tensor, int]] = WeakKeyDictionary()

    def count(self, rows: dict[int, tuple[Sequence, Ids]], like: Tensor) -> Tensor:
        """Counts in the shape of `like`. Each given row counts its sequence and its draft, and the others are zero."""
        zeros = like.new_zeros(like.shape[1])
        counts = [zeros] * len(like)
        cells = []
        for index, (sequence, draft) in rows.items():
            counts[index], end = self._catch_up(sequence, zeros)
            cells.append(np.asarray(sequence.tokens[end:] + draft) + index * len(zeros))
        return _add_ones(torch.cat(counts), np.concatenate(cells)).view_as(like)

    def _catch_up(self, sequence: Sequence, zeros: Tensor) -> tuple[Tensor, int]:
        """The counts up to a position near the end, and that position."""
        counts, end = self._counts.get(sequence) or (zeros, 0 if self._with_prompt else sequence.prompt_length)
        if len(sequence.tokens) - end > MAX_TAIL_TOKENS:
            counts, end = _add_ones(counts.clone(), np.asarray(sequence.tokens[end:])), len(sequence.tokens)
            self._counts[sequence] = counts, end
        return counts, end


def _add_ones(counts: Tensor, cells: np.ndarray) -> Tensor:
    """Add one to `counts` at each of these indices, in place."""
    return counts.index_add_(0, upload(cells, counts.device), counts.new_ones(len(cells)))
