"""Finds out whether a stock module computes what one of `fused_modules` does, by comparing their outputs.

Each match runs the module's own code on a narrow float32 copy with random weights. So it is quick at any size, and it
tells near misses apart that 16 bits would not. Inputs range from tiny to huge, to show an epsilon or a clamp.
"""

import copy
import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from engine_adapter.local.cpu.backend import CpuBackend
from engine_adapter.local.runners.paged.attention_hook import set_attention
from engine_adapter.local.runners.paged.compute_backend import Activation
from engine_adapter.local.runners.paged.fused_modules import (
    AttentionPattern,
    DecoderLayerPattern,
    MlpPattern,
    NormPattern,
)

NARROW_WIDTH = 8
"""The size of a narrow copy's input and output."""
TOKEN_SCALES = torch.logspace(-4, 3, 8)[None, :, None]
"""The magnitude of each token of a test input."""
TOLERANCE = 2e-5
LATE_POSITION = 1 << 20
"""Some models scale their queries only at late positions, so attention is tested beyond any such threshold."""
RECORDING_ATTENTION = "tokensieve-recording"
_REFERENCE = CpuBackend()


def match_norm(stock: nn.Module) -> NormPattern | None:
    eps = getattr(stock, "variance_epsilon", getattr(stock, "eps", None))
    weights = dict(stock.named_parameters())
    # A second input, such as a gate, may be optional, and would then go unseen.
    takes_more = len(inspect.signature(stock.forward).parameters) != 1
    if (
        not isinstance(eps, float)
        or takes_more
        or not _has_only_weights(stock, ["weight"])
        or weights["weight"].ndim != 1
    ):
        return None
    narrow, x = _narrow_copy(stock), _input(len(weights["weight"]))
    patterns = [NormPattern(eps, offset) for offset in (0.0, 1.0)]
    return next((pattern for pattern in patterns if _returns(partial(narrow, x), _normed(x, narrow, pattern))), None)


def match_mlp(stock: nn.Module) -> MlpPattern | None:
    """Match a gated MLP, whose gate and up projection may be two matrices or one."""
    linears = {name: child for name, child in stock.named_children() if type(child) is nn.Linear}
    if len(linears) not in (2, 3) or not _has_only_weights(stock, linears):
        return None
    if len(inspect.signature(stock.forward).parameters) != 1:
        return None
    for down, last in linears.items():
        names = tuple(name for name in linears if name != down)
        if sum(linears[name].out_features for name in names) != 2 * last.in_features or not _joinable(stock, names):
            continue
        narrow, x = _narrow_copy(stock, names, down), _input()
        for gate_up in dict.fromkeys([names, names[::-1]]):
            for activation in get_args(Activation):
                expected = getattr(narrow, down)(_REFERENCE.gate(_project(narrow, gate_up, x), activation))
                if _returns(partial(narrow, x), expected):
                    return MlpPattern(gate_up, down, activation)
    return None


def match_attention(stock: Any, head_size: int) -> AttentionPattern | None:
    """Match the projections, head norms and rotation. `AttentionLayer` has the scale, window, soft cap and sinks."""
    projections = [name for name in (*AttentionPattern.QKV, "o_proj") if type(getattr(stock, name, None)) is nn.Linear]
    norms = [name for name in ("q_norm", "k_norm") if isinstance(getattr(stock, name, None), nn.Module)]
    if len(projections) < 4 or not _joinable(stock, AttentionPattern.QKV):
        return None
    if not _has_only_weights(stock, [*projections, *norms, "sinks"]):
        return None
    patterns = {match_norm(getattr(stock, name)) for name in norms}
    both_alike = len(norms) == 2 and len(patterns) == 1 and None not in patterns
    if norms and not (both_alike and len(stock.q_norm.weight) == head_size):
        return None
    narrow = _narrow_copy(stock, AttentionPattern.QKV, "o_proj")
    norm = next(iter(patterns), None)
    set_attention(narrow.config, RECORDING_ATTENTION)
    rope = getattr(stock.config, "rope_parameters", None) or {}
    half = int(head_size * rope.get("partial_rotary_factor", 1)) // 2
    # Most models pass each angle twice, and a few once. The last case is a layer that does not rotate.
    for turning, repeats in (half, 2), (half, 1), (0, 2):
        angles = torch.cat([_random(half)] * repeats, -1)
        if _attention_matches(narrow, AttentionPattern(turning, norm), head_size, angles):
            return AttentionPattern(turning, norm)
    return None


def match_decoder_layer(stock: nn.Module) -> DecoderLayerPattern | None:
    """Match how a layer connects its four parts, which are replaced by simple functions for the comparison."""
    children = [name for name, _ in stock.named_children()]
    others = [name for name in children if name not in DecoderLayerPattern.PARTS]
    scale = getattr(stock, "residual_multiplier", 1.0)
    if (
        len(children) != 4
        or len(others) != 1
        or not _has_only_weights(stock, children)
        or not isinstance(scale, int | float)
    ):
        return None
    first_norm, attention, second_norm, mlp = (partial(_dummy_part, phase) for phase in range(4))
    wired = copy.copy(stock)
    parts = first_norm, lambda hidden_states, **_: (attention(hidden_states), None), second_norm, mlp
    vars(wired).update(zip((*DecoderLayerPattern.PARTS, *others), parts, strict=True))
    x = _input()
    middle = x + scale * attention(first_norm(x))
    expected = middle + scale * mlp(second_norm(middle))
    matches = _returns(lambda: wired.forward(x, attention_mask=None, position_embeddings=None), expected)
    return DecoderLayerPattern(others[0], scale) if matches else None


def _attention_matches(narrow: Any, pattern: AttentionPattern, head_size: int, angles: Tensor) -> bool:
    x, rotation = _input(), (angles.cos(), angles.sin())
    queries, keys, values = (getattr(narrow, name)(x).unflatten(-1, (-1, head_size)) for name in pattern.QKV)
    if pattern.norm:
        queries, keys = _normed(queries, narrow.q_norm, pattern.norm), _normed(keys, narrow.k_norm, pattern.norm)
    queries, keys = (_rotated(each, angles[..., : pattern.half]) for each in (queries, keys))
    mixed, seen = _random(narrow.o_proj.in_features), list[Tensor]()

    def run() -> Tensor:
        positions = torch.arange(LATE_POSITION, LATE_POSITION + x.shape[1])[None]
        inputs = {"position_embeddings": rotation, "position_ids": positions, "attention_mask": None}
        output = narrow(hidden_states=x, recording=(seen, mixed), **inputs)[0]
        return torch.cat([*(each.transpose(1, 2).flatten(2) for each in seen), output], -1)

    heads = [each.flatten(2) for each in (queries, keys, values)]
    return _returns(run, *heads, narrow.o_proj(mixed))


def _record(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any) -> tuple[Tensor, None]:
    """An attention function that records its inputs, and returns the output that it was told to."""
    seen, mixed = options["recording"]
    seen += query, key, value
    return mixed.unflatten(-1, (query.shape[1], -1)), None


def _returns(run: Callable[[], Any], *expected: Tensor) -> bool:
    """Whether `run` returns these tensors side by side. Each token's error is measured against its own magnitude."""
    try:
        actual = run().split([each.shape[-1] for each in expected], -1)
    except Exception:  # The module wants other inputs, or gives other outputs.
        return False
    pairs = zip(actual, expected, strict=True)
    return all(a.shape == e.shape and ((a - e).norm(dim=-1) <= TOLERANCE * e.norm(dim=-1)).all() for a, e in pairs)


def _has_only_weights(stock: nn.Module, names: Collection[str]) -> bool:
    """Whether the module has weights, all under these names, and no buffers."""
    owners = {name.partition(".")[0] for name, _ in stock.named_parameters()}
    return bool(owners) and owners <= set(names) and next(stock.buffers(), None) is None


def _joinable(stock: nn.Module, names: Collection[str]) -> bool:
    """Whether the named linear layers can become one: they take the same size, and all or none have a bias."""
    return len({(linear.in_features, linear.bias is None) for linear in map(stock.get_submodule, names)}) == 1


def _narrow_copy(stock: Any, inputs: Collection[str] = (), output: str | None = None) -> Any:
    """A copy with random weights, in which the named projections take or give `NARROW_WIDTH` numbers."""
    replacements: dict[int, Any] = {}
    for seed, (name, weight) in enumerate(stock.named_parameters()):
        owner, shape = name.partition(".")[0], list(weight.shape)
        if owner == output:
            shape[0] = NARROW_WIDTH
        elif owner in inputs and weight.ndim == 2:
            shape[1] = NARROW_WIDTH
        random = torch.randn(shape, generator=torch.Generator().manual_seed(seed + 1))
        replacements[id(weight)] = nn.Parameter(random, requires_grad=False)
    return copy.deepcopy(stock, replacements)


def _random(width: int) -> Tensor:
    return torch.randn(1, TOKEN_SCALES.shape[1], width, generator=torch.Generator().manual_seed(0))


def _input(width: int = NARROW_WIDTH) -> Tensor:
    """A test input. Its mean is not zero, so that a norm which subtracts the mean gives another result."""
    return (_random(width) + 0.5) * TOKEN_SCALES


def _dummy_part(phase: int, x: Tensor) -> Tensor:
    """A nonlinear function that differs for each `phase`, so that parts in another order give another result."""
    return x * F.softsign(x + phase + 1)


def _project(module: nn.Module, names: Collection[str], x: Tensor) -> Tensor:
    return torch.cat([getattr(module, name)(x) for name in names], -1)


def _normed(x: Tensor, module: Any, pattern: NormPattern) -> Tensor:
    return _REFERENCE.norm(x, module.weight + pattern.offset, pattern.eps)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin, half = angles.cos()[:, :, None], angles.sin()[:, :, None], angles.shape[-1]
    first, second, rest = heads.tensor_split([half, 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


AttentionInterface.register(RECORDING_ATTENTION, _record)
