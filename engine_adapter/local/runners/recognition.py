"""Whether a stock module computes what one of our stand-ins does. Names only suggest a formula, and numbers decide.

Each check runs the module's own code on a narrow float32 copy with random weights. So it is quick at any size, and it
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
from engine_adapter.local.runners.backend import Activation
from engine_adapter.local.runners.modules import AttentionForm, BlockForm, MlpForm, NormForm

WIDTH = 8
"""Of a copy's input and output."""
SCALES = torch.logspace(-4, 3, 8)[None, :, None]
"""One for each token of an input."""
TOLERANCE = 2e-5
LATE = 1 << 20
"""A position beyond any from which a model scales its queries."""
RECORDING = "tokensieve-recognition"
_REFERENCE = CpuBackend()


def norm_form(stock: nn.Module) -> NormForm | None:
    eps = getattr(stock, "variance_epsilon", getattr(stock, "eps", None))
    weights = dict(stock.named_parameters())
    # A second input, such as a gate, may be optional, and would then go unseen.
    takes_more = len(inspect.signature(stock.forward).parameters) != 1
    if not isinstance(eps, float) or takes_more or not _holds_only(stock, ["weight"]) or weights["weight"].ndim != 1:
        return None
    narrow, x = _narrowed(stock), _input(len(weights["weight"]))
    forms = [NormForm(eps, offset) for offset in (0.0, 1.0)]
    return next((form for form in forms if _same(partial(narrow, x), _normed(x, narrow, form))), None)


def mlp_form(stock: nn.Module) -> MlpForm | None:
    """The gate and the up projection may be two matrices or one."""
    linears = {name: child for name, child in stock.named_children() if type(child) is nn.Linear}
    if len(linears) not in (2, 3) or not _holds_only(stock, linears):
        return None
    if len(inspect.signature(stock.forward).parameters) != 1:
        return None
    for down, last in linears.items():
        names = tuple(name for name in linears if name != down)
        if sum(linears[name].out_features for name in names) != 2 * last.in_features or not _joinable(stock, names):
            continue
        narrow, x = _narrowed(stock, names, down), _input()
        for gate_up in dict.fromkeys([names, names[::-1]]):
            for activation in get_args(Activation):
                expected = getattr(narrow, down)(_REFERENCE.gate(_project(narrow, gate_up, x), activation))
                if _same(partial(narrow, x), expected):
                    return MlpForm(gate_up, down, activation)
    return None


def attention_form(stock: Any, head_size: int) -> AttentionForm | None:
    """Scale, window, cap and sinks are the layer's, and are not looked at here."""
    projections = [name for name in (*AttentionForm.QKV, "o_proj") if type(getattr(stock, name, None)) is nn.Linear]
    norms = [name for name in ("q_norm", "k_norm") if isinstance(getattr(stock, name, None), nn.Module)]
    if len(projections) < 4 or not _joinable(stock, AttentionForm.QKV):
        return None
    if not _holds_only(stock, [*projections, *norms, "sinks"]):
        return None
    forms = {norm_form(getattr(stock, name)) for name in norms}
    if norms and (len(norms) + len(forms) != 3 or None in forms or len(stock.q_norm.weight) != head_size):
        return None
    narrow, norm = _narrowed(stock, AttentionForm.QKV, "o_proj"), next(iter(forms), None)
    narrow.config._attn_implementation = RECORDING
    rope = getattr(stock.config, "rope_parameters", None) or {}
    half = int(head_size * rope.get("partial_rotary_factor", 1)) // 2
    # Most models pass each angle twice, and a few once.
    for turning, repeats in (half, 2), (half, 1), (0, 2):
        if _attends_as(narrow, AttentionForm(turning, norm), head_size, torch.cat([_random(half)] * repeats, -1)):
            return AttentionForm(turning, norm)
    return None


def block_form(stock: nn.Module) -> BlockForm | None:
    """Its parts are replaced by simple functions, so that only the way in which it connects them is checked."""
    children = [name for name, _ in stock.named_children()]
    others = [name for name in children if name not in BlockForm.PARTS]
    scale = getattr(stock, "residual_multiplier", 1.0)
    if len(children) != 4 or len(others) != 1 or not _holds_only(stock, children) or not isinstance(scale, int | float):
        return None
    first_norm, attention, second_norm, mlp = (partial(_bend, phase) for phase in range(4))
    wired = copy.copy(stock)
    parts = first_norm, lambda hidden_states, **_: (attention(hidden_states), None), second_norm, mlp
    vars(wired).update(zip((*BlockForm.PARTS, *others), parts, strict=True))
    x = _input()
    middle = x + scale * attention(first_norm(x))
    expected = middle + scale * mlp(second_norm(middle))
    matches = _same(lambda: wired.forward(x, attention_mask=None, position_embeddings=None), expected)
    return BlockForm(others[0], scale) if matches else None


def _attends_as(narrow: Any, form: AttentionForm, head_size: int, angles: Tensor) -> bool:
    x, rotation = _input(), (angles.cos(), angles.sin())
    queries, keys, values = (getattr(narrow, name)(x).unflatten(-1, (-1, head_size)) for name in form.QKV)
    if form.norm:
        queries, keys = _normed(queries, narrow.q_norm, form.norm), _normed(keys, narrow.k_norm, form.norm)
    queries, keys = (_rotated(each, angles[..., : form.half]) for each in (queries, keys))
    mixed, seen = _random(narrow.o_proj.in_features), list[Tensor]()

    def run() -> Tensor:
        positions = torch.arange(LATE, LATE + x.shape[1])[None]
        inputs = {"position_embeddings": rotation, "position_ids": positions, "attention_mask": None}
        output = narrow(hidden_states=x, recording=(seen, mixed), **inputs)[0]
        return torch.cat([*(each.transpose(1, 2).flatten(2) for each in seen), output], -1)

    heads = [each.flatten(2) for each in (queries, keys, values)]
    return _same(run, *heads, narrow.o_proj(mixed))


def _record(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any) -> tuple[Tensor, None]:
    seen, mixed = options["recording"]
    seen += query, key, value
    return mixed.unflatten(-1, (query.shape[1], -1)), None


def _same(run: Callable[[], Any], *expected: Tensor) -> bool:
    """Whether `run` gives these tensors side by side. Each token of each counts by its own size."""
    try:
        actual = run().split([each.shape[-1] for each in expected], -1)
    except Exception:  # The module wants other inputs, or gives other outputs.
        return False
    pairs = zip(actual, expected, strict=True)
    return all(a.shape == e.shape and ((a - e).norm(dim=-1) <= TOLERANCE * e.norm(dim=-1)).all() for a, e in pairs)


def _holds_only(stock: nn.Module, names: Collection[str]) -> bool:
    """Whether it has weights, all under these names, and no buffers."""
    owners = {name.partition(".")[0] for name, _ in stock.named_parameters()}
    return bool(owners) and owners <= set(names) and next(stock.buffers(), None) is None


def _joinable(stock: nn.Module, names: Collection[str]) -> bool:
    return len({(linear.in_features, linear.bias is None) for linear in map(stock.get_submodule, names)}) == 1


def _narrowed(stock: Any, inputs: Collection[str] = (), output: str | None = None) -> Any:
    """A copy with random weights, in which the named projections take or give `WIDTH` numbers."""
    replacements: dict[int, Any] = {}
    for seed, (name, weight) in enumerate(stock.named_parameters()):
        owner, shape = name.partition(".")[0], list(weight.shape)
        if owner == output:
            shape[0] = WIDTH
        elif owner in inputs and weight.ndim == 2:
            shape[1] = WIDTH
        random = torch.randn(shape, generator=torch.Generator().manual_seed(seed + 1))
        replacements[id(weight)] = nn.Parameter(random, requires_grad=False)
    return copy.deepcopy(stock, replacements)


def _random(width: int) -> Tensor:
    return torch.randn(1, SCALES.shape[1], width, generator=torch.Generator().manual_seed(0))


def _input(width: int = WIDTH) -> Tensor:
    """Its mean is not zero, so that a norm which subtracts the mean differs."""
    return (_random(width) + 0.5) * SCALES


def _bend(phase: int, x: Tensor) -> Tensor:
    return x * F.softsign(x + phase + 1)


def _project(module: nn.Module, names: Collection[str], x: Tensor) -> Tensor:
    return torch.cat([getattr(module, name)(x) for name in names], -1)


def _normed(x: Tensor, module: Any, form: NormForm) -> Tensor:
    return _REFERENCE.norm(x, module.weight + form.offset, form.eps)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin, half = angles.cos()[:, :, None], angles.sin()[:, :, None], angles.shape[-1]
    first, second, rest = heads.tensor_split([half, 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


AttentionInterface.register(RECORDING, _record)
