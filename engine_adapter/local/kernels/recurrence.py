# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Linear attention over the state slots, for decoding, drafts and prompts in one launch.

A program holds some columns of one head's state in registers, and takes one span's tokens in turn. That is slow for a
long prompt, which goes to flash-linear-attention's chunked kernels if they are installed.
"""

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.local.runners.paged.batch import SPAN_FIELDS, Batch, Span, upload
from engine_adapter.local.runners.paged.layers import RECENT_TOKENS, Recurrence

log = logging.getLogger(__name__)

BLOCK_V = 32
MIN_CHUNKED_TOKENS = 32
"""Shorter prompts do not go to the chunked kernels. The self-test's text is longer, so it covers them."""


def scan(queries: Tensor, inputs: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
    out, spans = queries.new_empty(len(queries), layer.heads, layer.value_size), batch.spans
    prompts = [span for span in batch.shape.known_spans if span.committed >= MIN_CHUNKED_TOKENS and not span.replayed]
    if prompts and queries.itemsize == 2 and chunked_kernels():
        for span in prompts:
            rows = slice(span.row, span.row + span.committed)
            out[rows] = _scan_in_chunks(queries[rows], inputs[rows], layer, span)
        if Span not in batch.memo:
            rest = [_drafted_part(span) if span in prompts else span for span in batch.shape.known_spans]
            batch.memo[Span] = upload(np.array(rest), queries.device)
        spans = batch.memo[Span]
    _scan[batch.shape.spans, layer.heads, triton.cdiv(layer.value_size, BLOCK_V)](
        queries.contiguous(),
        inputs,
        layer.recent,
        layer.states,
        spans,
        out,
        HEADS=layer.heads,
        KEY_HEADS=layer.key_heads,
        KEY_SIZE=layer.key_size,
        VALUE_SIZE=layer.value_size,
        DELTA=layer.delta,
        RECENT_TOKENS=RECENT_TOKENS,
        FIELDS=SPAN_FIELDS,
        BLOCK_K=triton.next_power_of_2(layer.key_size),
        BLOCK_V=BLOCK_V,
    )
    return out


@cache
def chunked_kernels() -> Any:
    """flash-linear-attention's operations, or None."""
    if find_spec("fla"):
        return import_module("fla.ops")
    log.info("This model would read long prompts faster with flash-linear-attention: install the `cuda` extra.")
    return None


def _scan_in_chunks(queries: Tensor, inputs: Tensor, layer: Recurrence, span: Span) -> Tensor:
    keys, values, decays, rates = layer.unpack(inputs)
    state, dtype = layer.states[span.state_slot, None], queries.dtype
    q, k = (each.to(dtype).repeat_interleave(layer.heads // layer.key_heads, 1)[None] for each in (queries, keys))
    shared = {"g": decays[None], "initial_state": state if span.position else None, "output_final_state": True}
    if layer.delta:
        out, final = chunked_kernels().chunk_gated_delta_rule(
            q, k, values[None].to(dtype), beta=rates[None].to(dtype), use_qk_l2norm_in_kernel=True, **shared
        )
    else:
        out, final = chunked_kernels().chunk_simple_gla(
            q, k, (values * rates[..., None])[None].to(dtype), scale=1.0, **shared
        )
    state.copy_(final)
    return torch.squeeze(out, 0)


def _drafted_part(span: Span) -> Span:
    """What is left of a span once the chunked kernels have taken its committed tokens."""
    done = span.committed
    return span._replace(row=span.row + done, tokens=span.tokens - done, position=span.position + done, committed=0)


@triton.jit(do_not_specialize_on_alignment=["spans"])
def _scan(
    queries,
    inputs,
    recent,
    states,
    spans,
    out,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DELTA: tl.constexpr,
    RECENT_TOKENS: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    span = spans + tl.program_id(0) * FIELDS
    count = tl.load(span + 1).to(tl.int32)
    if count == 0:
        return
    first_row, position, slot = tl.load(span), tl.load(span + 2), tl.load(span + 3)
    replayed, committed = tl.load(span + 4).to(tl.int32), tl.load(span + 5).to(tl.int32)

    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    WIDTH: tl.constexpr = KEYS + VALUES + 2 * HEADS
    head = tl.program_id(1)
    row, column = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key, in_value = row < KEY_SIZE, column < VALUE_SIZE
    key_at, value_at = head // (HEADS // KEY_HEADS) * KEY_SIZE + row, head * VALUE_SIZE + column
    stored = states + ((slot * HEADS + head) * KEY_SIZE + row[:, None]) * VALUE_SIZE + column[None, :]
    in_state = in_key[:, None] & in_value[None, :]

    state = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    if position > replayed:
        state = tl.load(stored, in_state, 0.0)
    for index in range(replayed):
        token = recent + (slot * RECENT_TOKENS + (position - replayed + index) % RECENT_TOKENS) * WIDTH
        state = _update_state(state, token, head, key_at, in_key, value_at, in_value, KEYS, VALUES, HEADS, DELTA)
    for index in range(count):
        token = inputs + (first_row + index) * WIDTH
        state = _update_state(state, token, head, key_at, in_key, value_at, in_value, KEYS, VALUES, HEADS, DELTA)
        query = tl.load(queries + (first_row + index) * KEYS + key_at, in_key, 0.0).to(tl.float32)
        if DELTA:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
        output = tl.sum(state * query[:, None], 0)
        tl.store(out + (first_row + index) * VALUES + value_at, output.to(out.dtype.element_ty), in_value)
        if index + 1 == committed:
            tl.store(stored, state, in_state)


@triton.jit
def _update_state(
    state,
    token,
    head,
    key_at,
    in_key,
    value_at,
    in_value,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    DELTA: tl.constexpr,
):
    key, value = tl.load(token + key_at, in_key, 0.0), tl.load(token + KEYS + value_at, in_value, 0.0)
    decay, rate = tl.load(token + KEYS + VALUES + head), tl.load(token + KEYS + VALUES + HEADS + head)
    state *= tl.exp(decay)
    if DELTA:
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        value -= tl.sum(state * key[:, None], 0)
    return state + key[:, None] * (value * rate)[None, :]
