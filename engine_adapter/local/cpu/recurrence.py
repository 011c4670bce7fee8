"""Convolutions and linear attention over the state slots. A state is large, so it is updated in place."""

from itertools import groupby, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_adapter.local.runners.paged.batch import Batch, Span, recent_row
from engine_adapter.local.runners.paged.layers import Convolution, Recurrence

BLOCK_TOKENS = 64
"""A prompt is scanned in blocks of this many tokens. The work within a block grows with the square of its size."""


class ConvolutionTaps(NamedTuple):
    """Where a step's convolutions of one width find their inputs."""

    earlier: Tensor
    """The rows of `recent` that come before each span."""
    absent: Tensor
    """The indices in `earlier` of positions before a sequence's first token, which count as zero."""
    sources: tuple[Tensor, ...]
    """For each tap but the last, each token's row among the earlier inputs followed by the step's own."""


class ScanInputs(NamedTuple):
    """What a recurrence takes, for each token and head."""

    pairs: Tensor
    """A query and a key, together because both are multiplied by the state."""
    values: Tensor
    decays: Tensor
    rates: Tensor


def convolve(inputs: Tensor, layer: Convolution, batch: Batch) -> Tensor:
    if (key := (ConvolutionTaps, len(layer.weight))) not in batch.memo:
        batch.memo[key] = _taps(_spans(batch), len(layer.weight) - 1)
    taps: ConvolutionTaps = batch.memo[key]
    rows = torch.cat([layer.recent.index_select(0, taps.earlier).index_fill_(0, taps.absent, 0), inputs]).float()
    *weights, newest = layer.weight
    output = rows[len(taps.earlier) :] * newest
    for source, weight in zip(taps.sources, weights, strict=True):
        output.addcmul_(rows.index_select(0, source), weight)
    if layer.bias is not None:
        output += layer.bias
    return (F.silu(output, inplace=True) if layer.silu else output).type_as(inputs)


def scan(queries: Tensor, inputs: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
    outputs = []
    for decoding, neighbours in groupby(_spans(batch), _is_plain_decode):
        spans = list(neighbours)
        if decoding:
            rows = slice(spans[0].row, spans[-1].row + 1)
            outputs.append(_scan_single_tokens(queries[rows], inputs[rows], layer, spans))
        else:
            outputs += [_scan_span(queries, inputs, layer, span) for span in spans]
    return torch.cat(outputs).type_as(queries)


def _spans(batch: Batch) -> list[Span]:
    if Span not in batch.memo:
        spans = map(Span._make, batch.spans.view(batch.shape.spans, -1).tolist())
        batch.memo[Span] = [span for span in spans if span.tokens]
    found: list[Span] = batch.memo[Span]
    return found


def _taps(spans: list[Span], reach: int) -> ConvolutionTaps:
    before = [(span, position) for span in spans for position in range(span.position - reach, span.position)]
    sources: list[list[int]] = [[] for _ in range(reach)]
    for index, span in enumerate(spans):
        first = len(before) + span.row
        rows = [*range(index * reach, (index + 1) * reach), *range(first, first + span.tokens)]
        for tap, source in enumerate(sources):
            source += rows[tap : tap + span.tokens]
    return ConvolutionTaps(
        torch.tensor([recent_row(span, position) for span, position in before]),
        torch.tensor([row for row, (_, position) in enumerate(before) if position < 0], dtype=torch.int64),
        torch.tensor(sources).unbind(),
    )


def _is_plain_decode(span: Span) -> bool:
    """Whether the span is one token that continues a stored state, with no draft before or after it."""
    return span.tokens == span.committed == 1 and span.position > 0 and not span.replayed


def _prepare(queries: Tensor, inputs: Tensor, layer: Recurrence) -> ScanInputs:
    keys, values, decays, rates = layer.unpack(inputs)
    pairs = torch.stack([queries.float(), keys], 2)
    if layer.delta:
        pairs *= pairs.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
        pairs[:, :, 0] *= layer.key_size**-0.5
    if layer.key_heads < layer.heads:
        pairs = pairs.repeat_interleave(layer.heads // layer.key_heads, 1)
    return ScanInputs(pairs, values, decays, rates)


def _scan_single_tokens(queries: Tensor, inputs: Tensor, layer: Recurrence, spans: list[Span]) -> Tensor:
    """Advance each span's state by one token."""
    pairs, values, decays, rates = _prepare(queries, inputs, layer)
    states, fades = [layer.states[span.state_slot] for span in spans], decays.exp()[..., None, None]
    # The old state is read by the query and the key in one product. The new token's share is added at the end.
    read = torch.stack([torch.bmm(pair, state) for pair, state in zip(pairs, states, strict=True)]).mul_(fades)
    (queries, keys), (answered, recalled) = pairs.unbind(2), read.unbind(2)
    written = (values - recalled if layer.delta else values) * rates[..., None]
    for state, fade, key, value in zip(states, fades, keys[..., None], written[:, :, None], strict=True):
        state.mul_(fade).addcmul_(key, value)
    return answered.addcmul(written, (queries * keys).sum(-1, keepdim=True))


def _scan_span(queries: Tensor, inputs: Tensor, layer: Recurrence, span: Span) -> Tensor:
    """Scan one prompt chunk or draft, after replaying the accepted tokens of the last draft."""
    rows, start = slice(span.row, span.row + span.tokens), span.position - span.replayed
    queries, inputs, stored = queries[rows], inputs[rows], layer.states[span.state_slot]
    if span.replayed:
        inputs = torch.cat([layer.recent[[recent_row(span, at) for at in range(start, span.position)]], inputs])
        queries = F.pad(queries, (0, 0, 0, 0, span.replayed, 0))
    if start == 0:
        stored.zero_()
    tokens = _prepare(queries, inputs, layer)
    committed = span.replayed + span.committed if span.committed else 0
    # Drafts join the last block of committed tokens, so the state after them is never needed.
    edges = [0, *range(BLOCK_TOKENS, committed, BLOCK_TOKENS), len(inputs)]
    outputs = []
    for first, end in pairwise(edges):
        block = ScanInputs._make(each[first:end].transpose(0, 1) for each in tokens)
        outputs.append(_scan_block(stored, block, min(committed, end) - first, delta=layer.delta))
    return torch.cat(outputs, 1)[:, span.replayed :].transpose(0, 1)


def _scan_block(state: Tensor, tokens: ScanInputs, committed: int, *, delta: bool) -> Tensor:
    """The recurrence as matrix products, on [head, token, …]. Only the first `committed` tokens update the state."""
    queries, keys = tokens.pairs.unbind(2)
    elapsed = tokens.decays.cumsum(1)[..., None]
    rates = tokens.rates[..., None]
    # How much is left of the state, and of each earlier token, at each token. The clamp keeps denormals out.
    fades = elapsed.clamp(min=-50).exp()
    between = (elapsed - elapsed.mT).clamp_(-50, 0).exp_().tril_()
    written = tokens.values * rates
    if delta:
        # What a token writes depends on what the earlier ones wrote under a similar key: a triangular system.
        written -= (keys @ state).mul_(fades * rates)
        overlaps = (keys @ keys.mT).mul_(between).mul_(rates)
        written = torch.linalg.solve_triangular(overlaps, written, upper=False, unitriangular=True)
    output = (queries @ state).mul_(fades).baddbmm_((queries @ keys.mT).mul_(between), written)
    if committed:
        faded_keys = keys[:, :committed] * between[:, committed - 1, :committed, None]
        state.mul_(fades[:, committed - 1, None]).baddbmm_(faded_keys.mT, written[:, :committed])
    return output
