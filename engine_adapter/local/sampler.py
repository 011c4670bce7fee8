"""One token for each row of logits, computed on the device.

A row's randomness is a function of its seed and position alone. So a seeded sequence gets the same tokens whatever
shares its batch, and whether or not it is drafted. Nothing is read back from the device until `Samples.read`.
"""

from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_adapter.local.pages import Ids
from engine_adapter.local.runners.batch import upload
from engine_adapter.local.sequence import Logprobs, Sequence

COLDEST = 1e-5
"""A lower temperature is greedy."""
SCORES_AT_ONCE = {"cpu": 1 << 19, "gpu": 1 << 24}
"""Sampling makes several copies of its scores. They must stay in a CPU's cache, and fit beside a GPU's KV cache."""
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
    rows: list[Row]
    ids: Tensor
    """For each row: the token, the favourite, then the likeliest tokens if any row asks for log-probabilities."""
    logprobs: Tensor | None

    def read(self) -> list[Pick]:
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
    def __init__(self, device: torch.device) -> None:
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._byte_as_bias = upload(np.where(bits, 0, -np.inf).astype(np.float32), device)

    def sample(self, logits: Tensor, rows: list[Row]) -> Samples:
        width = logits.shape[1]
        asked = [count for row in rows if (count := row.sequence.settings.logprobs) is not None]
        size = max(SCORES_AT_ONCE["cpu" if logits.is_cpu else "gpu"] // width, 1)
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        ids = torch.cat([self._choose(logits[part], rows[part]) for part in parts])
        if not asked:
            return Samples(rows, ids, None)
        top, values = zip(
            *(_logprobs(logits[part], ids[part, :1], min(max(asked), width)) for part in parts), strict=True
        )
        return Samples(rows, torch.cat([ids, torch.cat(top)], 1), torch.cat(values))

    def _choose(self, logits: Tensor, rows: list[Row]) -> Tensor:
        """Each row's token and favourite."""
        scores = logits.to(torch.float32, copy=True)
        sound = scores.amax(-1).isfinite()
        _penalise(scores, rows)
        _bias(scores, rows)
        watched = any(row.mask is not None and row.sequence.guide and row.sequence.guide.watchful for row in rows)
        favourites = _best(scores) if watched else None
        self._mask(scores, rows)
        tokens = _draw(scores, rows).where(sound, BROKEN)
        return torch.stack([tokens, tokens if favourites is None else favourites], dim=1)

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


def _penalise(scores: Tensor, rows: list[Row]) -> None:
    """The repetition penalty looks at the prompt too, as in transformers; the other two only at the output."""
    repeating = [index for index, row in enumerate(rows) if row.sequence.settings.repetition_penalty != 1]
    if repeating:
        histories = [rows[index].sequence.tokens + rows[index].draft for index in repeating]
        seen = _count(scores, repeating, histories) > 0
        penalty = _column([row.sequence.settings.repetition_penalty for row in rows], scores)
        scores.copy_(torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores))
    presence = [row.sequence.settings.presence_penalty for row in rows]
    frequency = [row.sequence.settings.frequency_penalty for row in rows]
    if any(presence) or any(frequency):
        outputs = [row.sequence.tokens[row.sequence.prompt_length :] + row.draft for row in rows]
        counts = _count(scores, list(range(len(rows))), outputs)
        scores -= counts * _column(frequency, scores) + (counts > 0) * _column(presence, scores)


def _count(scores: Tensor, indices: list[int], histories: list[Ids]) -> Tensor:
    width = scores.shape[1]
    cells = np.concatenate([np.asarray(ids) + index * width for index, ids in zip(indices, histories, strict=True)])
    counts = scores.new_zeros(scores.numel())
    return counts.index_add_(0, upload(cells, scores.device), scores.new_ones(len(cells))).view_as(scores)


def _bias(scores: Tensor, rows: list[Row]) -> None:
    biases = {
        index * scores.shape[1] + token: bias
        for index, row in enumerate(rows)
        for token, bias in row.sequence.settings.logit_bias.items()
    }
    if biases:
        cells = upload(np.array(list(biases)), scores.device)
        scores.view(-1).index_add_(0, cells, _column(list(biases.values()), scores)[:, 0])


def _draw(scores: Tensor, rows: list[Row]) -> Tensor:
    settings = [row.sequence.settings for row in rows]
    greedy = [each.temperature < COLDEST for each in settings]
    if all(greedy):
        return _best(scores)
    probabilities = (scores / _column([max(each.temperature, COLDEST) for each in settings], scores)).softmax(-1)
    if any(each.top_k or each.top_p < 1 or each.min_p for each in settings):
        probabilities *= probabilities >= _floor(probabilities, rows)
    # In float64, so that no rounding in the sum can give a masked token a share.
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    targets = upload(np.array([[_uniform(row)] for row in rows]), scores.device) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp_(max=scores.shape[1] - 1)
    return torch.where(upload(np.array(greedy), scores.device), _best(scores), tokens) if any(greedy) else tokens


def _floor(probabilities: Tensor, rows: list[Row]) -> Tensor:
    """The least probability that top-k, then top-p, then min-p keep in each row."""
    settings, width = [row.sequence.settings for row in rows], probabilities.shape[1]
    last = np.array([[min(each.top_k or width, width) - 1] for each in settings])
    ranked = _ranked(probabilities, int(last.max()) + 1)
    cumulative, last_of_k = ranked.cumsum(-1, dtype=torch.float64), upload(last, ranked.device)
    nucleus = cumulative.gather(1, last_of_k) * _column([each.top_p for each in settings], ranked)
    floor = ranked.gather(1, torch.searchsorted(cumulative, nucleus).minimum(last_of_k))
    return floor.maximum(ranked[:, :1] * _column([each.min_p for each in settings], ranked))


# On a CPU, numpy's vectorised argmax and sort are many times faster than torch's.
def _best(scores: Tensor) -> Tensor:
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _ranked(values: Tensor, count: int) -> Tensor:
    if values.is_cpu:
        return torch.from_numpy(np.sort(values.numpy())[:, -count:]).flip(-1)
    return values.topk(count).values


def _uniform(row: Row) -> float:
    place = f"{row.sequence.settings.seed} {len(row.sequence.tokens) + len(row.draft)}"
    return int.from_bytes(blake2b(place.encode(), digest_size=6).digest()) / 2**48


def _column(values: list[float], like: Tensor) -> Tensor:
    return upload(np.array(values, np.float32)[:, None], like.device)
