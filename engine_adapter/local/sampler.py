"""Samples one token for each row of logits, on the device.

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

from engine_adapter.local.cache.pages import Ids
from engine_adapter.local.runners.paged.batch import upload
from engine_adapter.local.sequence import SampleLogprobs, SamplingParams, Sequence
from engine_adapter.local.token_counts import TokenCounts

MIN_TEMPERATURE = 1e-5
"""A lower temperature means greedy decoding."""
MAX_SCORES_AT_ONCE = {"cpu": 1 << 19, "gpu": 1 << 24}
"""Sampling makes several copies of its scores, which must stay in a CPU's cache or fit beside a GPU's KV cache."""
TOP_P_CANDIDATES = 1024
"""Top-p first ranks only this many tokens, since a nucleus is seldom larger and a full sort is slow."""
NEEDS_FULL_SORT = -2
"""Stands for the token of a row whose nucleus is larger than the candidates. `Samples.read` samples that row again."""
INVALID_LOGITS = -1
"""Stands for the token of a row whose logits are NaN or infinite."""


class SampleRow(NamedTuple):
    """What the sampler needs to know about one row of logits."""

    sequence: Sequence
    draft: Ids
    """The drafted tokens that come before this row's position."""
    mask: int | None
    """One bit for each allowed token, or None if all are allowed."""


class SampledToken(NamedTuple):
    """The result for one row, on the host."""

    token: int
    unmasked_best: int
    """The likeliest token before the mask, which shows whether the model wanted to stop while it was reasoning."""
    logprobs: SampleLogprobs | None


@dataclass(slots=True)
class Samples:
    """A step's tokens, still on the device. Read them while the logits are valid."""

    rows: list[SampleRow]
    ids: Tensor
    """For each row: the token, `unmasked_best`, and then the likeliest tokens if any row asks for logprobs."""
    logprobs: Tensor | None
    resample: Callable[[list[int]], "Samples"]
    """Samples the given rows again, with every token as a candidate."""

    def read(self) -> list[SampledToken]:
        sampled = self._to_host()
        if to_redo := [index for index, result in enumerate(sampled) if result.token == NEEDS_FULL_SORT]:
            for index, result in zip(to_redo, self.resample(to_redo).read(), strict=True):
                sampled[index] = result
        return sampled

    def _to_host(self) -> list[SampledToken]:
        ids = self.ids.tolist()
        if self.logprobs is None:
            return [SampledToken(token, unmasked_best, None) for token, unmasked_best in ids]
        sampled = []
        for row, (token, unmasked_best, *top), (chosen, *values) in zip(
            self.rows, ids, self.logprobs.tolist(), strict=True
        ):
            count = row.sequence.params.logprobs
            logprobs = None if count is None else SampleLogprobs(chosen, list(zip(top, values, strict=True))[:count])
            sampled.append(SampledToken(token, unmasked_best, logprobs))
        return sampled


class Sampler:
    """Applies penalties, logit biases and the mask, and then draws a token. Each row has its own sampling params."""

    def __init__(self, device: torch.device) -> None:
        # For each byte of a mask, the eight numbers to add to its tokens' scores: zero or minus infinity.
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._byte_as_bias = upload(np.where(bits, 0, -np.inf).astype(np.float32), device)
        self._in_context, self._in_output = TokenCounts(with_prompt=True), TokenCounts(with_prompt=False)

    def sample(self, logits: Tensor, rows: list[SampleRow], candidates: int = TOP_P_CANDIDATES) -> Samples:
        def resample(indices: list[int]) -> Samples:
            return self.sample(logits[indices], [rows[index] for index in indices], candidates=width)

        width = logits.shape[1]
        logprob_counts = [count for row in rows if (count := row.sequence.params.logprobs) is not None]
        size = max(MAX_SCORES_AT_ONCE["cpu" if logits.is_cpu else "gpu"] // width, 1)
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        ids = torch.cat([self._choose(logits[part], rows[part], candidates) for part in parts])
        if not logprob_counts:
            return Samples(rows, ids, None, resample)
        top, values = zip(
            *(_logprobs(logits[part], ids[part, :1], min(max(logprob_counts), width)) for part in parts), strict=True
        )
        return Samples(rows, torch.cat([ids, torch.cat(top)], 1), torch.cat(values), resample)

    def _choose(self, logits: Tensor, rows: list[SampleRow], candidates: int) -> Tensor:
        """Each row's sampled token and its `unmasked_best`, as [row, 2]."""
        scores = logits.to(torch.float32, copy=True)
        finite = scores.amax(-1).isfinite()
        self._penalise(scores, rows)
        _add_logit_bias(scores, rows)
        may_be_reasoning = any(
            row.mask is not None and row.sequence.guide and row.sequence.guide.before_grammar for row in rows
        )
        unmasked_best = _argmax(scores) if may_be_reasoning else None
        self._mask(scores, rows)
        tokens = _draw(scores, rows, candidates).where(finite, INVALID_LOGITS)
        return torch.stack([tokens, tokens if unmasked_best is None else unmasked_best], dim=1)

    def _penalise(self, scores: Tensor, rows: list[SampleRow]) -> None:
        """The repetition penalty looks at the prompt too, as in transformers; the other two only at the output."""
        repetition = [row.sequence.params.repetition_penalty for row in rows]
        if chosen := {at: (row.sequence, row.draft) for at, row in enumerate(rows) if repetition[at] != 1}:
            seen = self._in_context.count(chosen, scores) > 0
            penalty = _column(repetition, scores)
            scores.copy_(torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores))
        presence = [row.sequence.params.presence_penalty for row in rows]
        frequency = [row.sequence.params.frequency_penalty for row in rows]
        if chosen := {at: (row.sequence, row.draft) for at, row in enumerate(rows) if presence[at] or frequency[at]}:
            counts = self._in_output.count(chosen, scores)
            scores -= counts * _column(frequency, scores) + (counts > 0) * _column(presence, scores)

    def _mask(self, scores: Tensor, rows: list[SampleRow]) -> None:
        masks = {index: row.mask for index, row in enumerate(rows) if row.mask is not None}
        if masks:
            width = scores.shape[1]
            packed = bytearray().join(mask.to_bytes(-(-width // 8), "little") for mask in masks.values())
            octets = upload(np.frombuffer(packed, np.uint8), scores.device).int()
            bias = self._byte_as_bias.index_select(0, octets).view(len(masks), -1)[:, :width]
            scores.index_add_(0, upload(np.array(list(masks)), scores.device), bias)


def _logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ids of the likeliest tokens; and the logprobs of the chosen token, followed by those of the likeliest."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32).clamp_(min=-9999)  # JSON has no infinity.
    top = logprobs.topk(count)
    return top.indices, torch.cat([logprobs.gather(1, tokens.clamp(min=0)), top.values], 1)


def _add_logit_bias(scores: Tensor, rows: list[SampleRow]) -> None:
    biases = {
        index * scores.shape[1] + token: bias
        for index, row in enumerate(rows)
        for token, bias in row.sequence.params.logit_bias.items()
    }
    if biases:
        cells = upload(np.array(list(biases)), scores.device)
        scores.view(-1).index_add_(0, cells, _column(list(biases.values()), scores)[:, 0])


def _draw(scores: Tensor, rows: list[SampleRow], candidates: int) -> Tensor:
    """Apply temperature, top-k, top-p and min-p, and pick each row's token from its cumulative distribution."""
    params = [row.sequence.params for row in rows]
    greedy = [each.temperature < MIN_TEMPERATURE for each in params]
    if all(greedy):
        return _argmax(scores)
    probabilities = (scores / _column([max(each.temperature, MIN_TEMPERATURE) for each in params], scores)).softmax(-1)
    needs_ranking = any(each.top_k or each.top_p < 1 for each in params)
    floor = sufficed = None
    if needs_ranking:
        floor, sufficed = _probability_floor(probabilities, params, candidates)
    if any(each.min_p for each in params):
        min_p_floor = probabilities.amax(-1, keepdim=True) * _column([each.min_p for each in params], scores)
        floor = min_p_floor if floor is None else floor.maximum(min_p_floor)
    if floor is not None:
        probabilities *= probabilities >= floor
    # In float64, so that no rounding in the sum can give a masked token a share.
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    targets = upload(np.array([[_random_fraction(row)] for row in rows]), scores.device) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp_(max=scores.shape[1] - 1)
    if sufficed is not None:
        tokens = tokens.where(sufficed, NEEDS_FULL_SORT)
    return torch.where(upload(np.array(greedy), scores.device), _argmax(scores), tokens) if any(greedy) else tokens


def _probability_floor(probabilities: Tensor, params: list[SamplingParams], candidates: int) -> tuple[Tensor, Tensor]:
    """The lowest probability that top-k and top-p keep in each row, and whether the candidates sufficed to find it."""
    width = probabilities.shape[1]
    top_k = np.array([[each.top_k if each.top_k < width else 0] for each in params])
    filtered = (top_k > 0) | np.array([[each.top_p < 1] for each in params])
    # The last rank that each row may need: that of top-k, or else of the last candidate if it has a top-p.
    last = np.where(top_k > 0, top_k, filtered * min(candidates, width)).clip(min=1) - 1
    ranked = _largest(probabilities, int(last.max()) + 1)
    last_of_row, has_k, is_filtered = (upload(each, ranked.device) for each in (last, top_k > 0, filtered))
    cumulative = ranked.cumsum(-1, dtype=torch.float64)
    nucleus = cumulative.gather(1, last_of_row).where(has_k, 1) * _column([each.top_p for each in params], ranked)
    end = torch.searchsorted(cumulative, nucleus)
    sufficed = (end <= last_of_row) | has_k | ~is_filtered | (candidates >= width)
    return ranked.gather(1, end.minimum(last_of_row)) * is_filtered, sufficed[:, 0]


# On a CPU, numpy's vectorised argmax and sort are many times faster than torch's.
def _argmax(scores: Tensor) -> Tensor:
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _largest(values: Tensor, count: int) -> Tensor:
    """The `count` largest values of each row, in descending order."""
    if values.is_cpu:
        return torch.from_numpy(np.sort(np.partition(values.numpy(), -count)[:, -count:])).flip(-1)
    return values.topk(count).values


def _random_fraction(row: SampleRow) -> float:
    """A number in [0, 1) that depends only on the row's seed and position."""
    place = f"{row.sequence.params.seed} {len(row.sequence.tokens) + len(row.draft)}"
    return int.from_bytes(blake2b(place.encode(), digest_size=6).digest()) / 2**48


def _column(values: list[float], like: Tensor) -> Tensor:
    """One value for each row, as a [row, 1] tensor on the device of `like`."""
    return upload(np.array(values, np.float32)[:, None], like.device)
