"""One token for each row of logits, computed on the device.

A row's randomness is a function of its seed and position alone. So a seeded sequence gets the same tokens whatever
shares its batch, and whether or not it is drafted. Nothing is read back from the device until `Samples.read`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_adapter.local.pages import Ids
from engine_adapter.local.runners.batch import upload
from engine_adapter.local.sequence import Logprobs, Sequence, Settings
from engine_adapter.local.tally import Tally

COLDEST = 1e-5
"""A lower temperature is greedy."""
SCORES_AT_ONCE = {"cpu": 1 << 19, "gpu": 1 << 24}
"""Sampling makes several copies of its scores. They must stay in a CPU's cache, and fit beside a GPU's KV cache."""
CANDIDATES = 1024
"""Top-p first ranks only this many tokens, since a nucleus is seldom larger and a full sort is slow."""
UNSETTLED = -2
"""The token of a row whose nucleus is larger. It is sampled again when it is read."""
BROKEN = -1
"""The token of a row whose logits are not numbers."""


class Row(NamedTuple):
    sequence: Sequence
    draft: Ids
    """The drafted tokens that this row takes as given."""
    mask: int | None


class Pick(NamedTuple):
    token: int
    favourite: int
    """The likeliest token before the mask."""
    logprobs: Logprobs | None


@dataclass(slots=True)
class Samples:
    """A step's tokens, still on the device. Read them while the logits are valid."""

    rows: list[Row]
    ids: Tensor
    """For each row: the token, the favourite, then the likeliest tokens if any row asks for log-probabilities."""
    logprobs: Tensor | None
    again: Callable[[list[int]], "Samples"]
    """Samples some of the rows with every token as a candidate."""

    def read(self) -> list[Pick]:
        picks = self._picks()
        if unsettled := [index for index, pick in enumerate(picks) if pick.token == UNSETTLED]:
            for index, pick in zip(unsettled, self.again(unsettled).read(), strict=True):
                picks[index] = pick
        return picks

    def _picks(self) -> list[Pick]:
        ids = self.ids.tolist()
        if self.logprobs is None:
            return [Pick(token, favourite, None) for token, favourite in ids]
        picks = []
        for row, (token, favourite, *top), (chosen, *values) in zip(
            self.rows, ids, self.logprobs.tolist(), strict=True
        ):
            count = row.sequence.settings.logprobs
            logprobs = None if count is None else Logprobs(chosen, list(zip(top, values, strict=True))[:count])
            picks.append(Pick(token, favourite, logprobs))
        return picks


class Sampler:
    """Penalties, biases, the mask and then the draw, for a batch whose rows have settings of their own."""

    def __init__(self, device: torch.device) -> None:
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._byte_as_bias = upload(np.where(bits, 0, -np.inf).astype(np.float32), device)
        self._in_context, self._in_output = Tally(with_prompt=True), Tally(with_prompt=False)

    def sample(self, logits: Tensor, rows: list[Row], candidates: int = CANDIDATES) -> Samples:
        def again(indices: list[int]) -> Samples:
            return self.sample(logits[indices], [rows[index] for index in indices], candidates=width)

        width = logits.shape[1]
        asked = [count for row in rows if (count := row.sequence.settings.logprobs) is not None]
        size = max(SCORES_AT_ONCE["cpu" if logits.is_cpu else "gpu"] // width, 1)
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        ids = torch.cat([self._choose(logits[part], rows[part], candidates) for part in parts])
        if not asked:
            return Samples(rows, ids, None, again)
        top, values = zip(
            *(_logprobs(logits[part], ids[part, :1], min(max(asked), width)) for part in parts), strict=True
        )
        return Samples(rows, torch.cat([ids, torch.cat(top)], 1), torch.cat(values), again)

    def _choose(self, logits: Tensor, rows: list[Row], candidates: int) -> Tensor:
        """Each row's token and favourite."""
        scores = logits.to(torch.float32, copy=True)
        sound = scores.amax(-1).isfinite()
        self._penalise(scores, rows)
        _bias(scores, rows)
        watched = any(row.mask is not None and row.sequence.guide and row.sequence.guide.watchful for row in rows)
        favourites = _best(scores) if watched else None
        self._mask(scores, rows)
        tokens = _draw(scores, rows, candidates).where(sound, BROKEN)
        return torch.stack([tokens, tokens if favourites is None else favourites], dim=1)

    def _penalise(self, scores: Tensor, rows: list[Row]) -> None:
        """The repetition penalty looks at the prompt too, as in transformers; the other two only at the output."""
        repetition = [row.sequence.settings.repetition_penalty for row in rows]
        if chosen := {at: (row.sequence, row.draft) for at, row in enumerate(rows) if repetition[at] != 1}:
            seen, penalty = self._in_context.count(chosen, scores) > 0, _column(repetition, scores)
            scores.copy_(torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores))
        presence = [row.sequence.settings.presence_penalty for row in rows]
        frequency = [row.sequence.settings.frequency_penalty for row in rows]
        if chosen := {at: (row.sequence, row.draft) for at, row in enumerate(rows) if presence[at] or frequency[at]}:
            counts = self._in_output.count(chosen, scores)
            scores -= counts * _column(frequency, scores) + (counts > 0) * _column(presence, scores)

    def _mask(self, scores: Tensor, rows: list[Row]) -> None:
        masks = {index: row.mask for index, row in enumerate(rows) if row.mask is not None}
        if masks:
            width = scores.shape[1]
            packed = bytearray().join(mask.to_bytes(-(-width // 8), "little") for mask in masks.values())
            octets = upload(np.frombuffer(packed, np.uint8), scores.device).int()
            bias = self._byte_as_bias.index_select(0, octets).view(len(masks), -1)[:, :width]
            scores.index_add_(0, upload(np.array(list(masks)), scores.device), bias)


def _logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The likeliest tokens, and the log-probabilities of the chosen token and then of those."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32).clamp_(min=-9999)  # JSON has no infinity.
    top = logprobs.topk(count)
    return top.indices, torch.cat([logprobs.gather(1, tokens.clamp(min=0)), top.values], 1)


def _bias(scores: Tensor, rows: list[Row]) -> None:
    biases = {
        index * scores.shape[1] + token: bias
        for index, row in enumerate(rows)
        for token, bias in row.sequence.settings.logit_bias.items()
    }
    if biases:
        cells = upload(np.array(list(biases)), scores.device)
        scores.view(-1).index_add_(0, cells, _column(list(biases.values()), scores)[:, 0])


def _draw(scores: Tensor, rows: list[Row], candidates: int) -> Tensor:
    settings = [row.sequence.settings for row in rows]
    greedy = [each.temperature < COLDEST for each in settings]
    if all(greedy):
        return _best(scores)
    probabilities = (scores / _column([max(each.temperature, COLDEST) for each in settings], scores)).softmax(-1)
    ranks = any(each.top_k or each.top_p < 1 for each in settings)
    floor, settled = _floor(probabilities, settings, candidates) if ranks else (None, None)
    if any(each.min_p for each in settings):
        least = probabilities.amax(-1, keepdim=True) * _column([each.min_p for each in settings], scores)
        floor = least if floor is None else floor.maximum(least)
    if floor is not None:
        probabilities *= probabilities >= floor
    # In float64, so that no rounding in the sum can give a masked token a share.
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    targets = upload(np.array([[_uniform(row)] for row in rows]), scores.device) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp_(max=scores.shape[1] - 1)
    if settled is not None:
        tokens = tokens.where(settled, UNSETTLED)
    return torch.where(upload(np.array(greedy), scores.device), _best(scores), tokens) if any(greedy) else tokens


def _floor(probabilities: Tensor, settings: list[Settings], candidates: int) -> tuple[Tensor, Tensor]:
    """The least probability that top-k and then top-p keep in each row, and whether the candidates sufficed to tell."""
    width = probabilities.shape[1]
    top_k = np.array([[each.top_k if each.top_k < width else 0] for each in settings])
    filtered = (top_k > 0) | np.array([[each.top_p < 1] for each in settings])
    last = np.where(top_k > 0, top_k, filtered * min(candidates, width)).clip(min=1) - 1
    ranked = _ranked(probabilities, int(last.max()) + 1)
    last_of_row, has_k, is_filtered = (upload(each, ranked.device) for each in (last, top_k > 0, filtered))
    cumulative = ranked.cumsum(-1, dtype=torch.float64)
    nucleus = cumulative.gather(1, last_of_row).where(has_k, 1) * _column([each.top_p for each in settings], ranked)
    end = torch.searchsorted(cumulative, nucleus)
    settled = (end <= last_of_row) | has_k | ~is_filtered | (candidates >= width)
    return ranked.gather(1, end.minimum(last_of_row)) * is_filtered, settled[:, 0]


# On a CPU, numpy's vectorised argmax and sort are many times faster than torch's.
def _best(scores: Tensor) -> Tensor:
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _ranked(values: Tensor, count: int) -> Tensor:
    if values.is_cpu:
        return torch.from_numpy(np.sort(np.partition(values.numpy(), -count)[:, -count:])).flip(-1)
    return values.topk(count).values


def _uniform(row: Row) -> float:
    place = f"{row.sequence.settings.seed} {len(row.sequence.tokens) + len(row.draft)}"
    return int.from_bytes(blake2b(place.encode(), digest_size=6).digest()) / 2**48


def _column(values: list[float], like: Tensor) -> Tensor:
    return upload(np.array(values, np.float32)[:, None], like.device)
