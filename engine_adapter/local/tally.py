"""How often each token occurs in a sequence, for the penalties. A long history is sent to the device only once."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from engine_adapter.local.pages import Ids
from engine_adapter.local.runners.batch import upload
from engine_adapter.local.sequence import Sequence

LONGEST_TAIL = 64
"""Up to this many recent tokens are sent with each step, since one copy for all rows is cheaper than one for each."""


class Tally:
    """Counts on the device, for as long as their sequence lives."""

    def __init__(self, *, with_prompt: bool) -> None:
        self._with_prompt = with_prompt
        self._kept: WeakKeyDictionary[Sequence, tuple[Tensor, int]] = WeakKeyDictionary()

    def count(self, rows: dict[int, tuple[Sequence, Ids]], like: Tensor) -> Tensor:
        """In the shape of `like`. Each given row counts its sequence and then its draft, and the others are zero."""
        nothing = like.new_zeros(like.shape[1])
        kept, cells = [nothing] * len(like), []
        for index, (sequence, draft) in rows.items():
            kept[index], end = self._catch_up(sequence, nothing)
            cells.append(np.asarray(sequence.tokens[end:] + draft) + index * len(nothing))
        return _with(torch.cat(kept), np.concatenate(cells)).view_as(like)

    def _catch_up(self, sequence: Sequence, nothing: Tensor) -> tuple[Tensor, int]:
        """The counts up to a position near the end, and that position."""
        counts, end = self._kept.get(sequence) or (nothing, 0 if self._with_prompt else sequence.prompt_length)
        if len(sequence.tokens) - end > LONGEST_TAIL:
            counts, end = _with(counts.clone(), np.asarray(sequence.tokens[end:])), len(sequence.tokens)
            self._kept[sequence] = counts, end
        return counts, end


def _with(counts: Tensor, cells: np.ndarray) -> Tensor:
    return counts.index_add_(0, upload(cells, counts.device), counts.new_ones(len(cells)))
