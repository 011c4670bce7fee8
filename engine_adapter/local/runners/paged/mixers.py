"""Recurrent layers under a stock transformers model, with every sequence of a step in one call.

transformers calls such a layer a mixer, and writes each around a few shared functions: one for the convolution, and one
for each kind of scan. A mixer keeps its own code and weights, and here gets our functions under those names. The names
are not public. If one changes, start-up says that the model does not fit, and `test_library_internals` fails.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine_adapter.local.runners.paged.batch import Batch
from engine_adapter.local.runners.paged.compute_backend import ComputeBackend
from engine_adapter.local.runners.paged.layers import (
    MAX_CONVOLUTION_TAPS,
    Convolution,
    Recurrence,
    UnsupportedModelError,
)

CONVOLUTION_FUNCTION = "causal_conv1d_forward"


class Mixers:
    """A network's convolutions and recurrences. Each is described at its first call, in `layer_discovery`."""

    def __init__(self, network: nn.Module, backend: ComputeBackend) -> None:
        self._backend = backend
        self.convolutions: dict[nn.Module, Convolution] = {}
        self.recurrences: dict[nn.Module, Recurrence] = {}
        for module in network.modules():
            if any(isinstance(child, nn.Conv1d) for child in module.children()):
                ours: dict[str, Callable[..., Any]] = {
                    CONVOLUTION_FUNCTION: self._convolve,
                    "torch_chunk_gated_delta_rule": partial(self._delta_rule, module),
                    "mamba2_scan_forward": self._state_space,
                }
                _rebind(module, ours)

    def _convolve(
        self, conv: nn.Conv1d, x: Tensor, _cache: None, _index: int, activation: str | None = None, **options: Any
    ) -> Tensor:
        """Takes and returns [1, channel, token]."""
        batch = Batch.from_kwargs(options)
        if (layer := self.convolutions.get(conv)) is None:
            self.convolutions[conv] = _describe(conv, activation)
            return x
        inputs = x[0].T
        output = self._backend.convolve(inputs, layer, batch)
        layer.recent[batch.recent] = inputs
        return output.T[None]

    def _delta_rule(
        self, mixer: nn.Module, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        if not options.get("use_qk_l2norm_in_kernel"):
            raise UnsupportedModelError("its delta rule does not normalise its keys")
        output = self._scan(mixer, query[0], key[0], value[0], g[0], beta[0], Batch.from_kwargs(options), delta=True)
        return output[None], None

    def _state_space(self, mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, _: None, **options: Any) -> Tensor:
        """Mamba 2 is linear attention, with C for queries, B for keys and the time step for a rate."""
        queries, keys = (each[0].unflatten(1, (mixer.n_groups, -1)) for each in (c, b))
        values = x[0].unflatten(1, (mixer.num_heads, -1))
        rates = F.softplus(dt[0].float() + mixer.dt_bias).clamp_(*mixer.time_step_limit)
        decays = rates * -mixer.A_log.float().exp()
        output = self._scan(mixer, queries, keys, values, decays, rates, Batch.from_kwargs(options), delta=False)
        return output.addcmul(values, mixer.D[:, None]).flatten(1)[None]

    def _scan(
        self,
        mixer: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decays: Tensor,
        rates: Tensor,
        batch: Batch,
        *,
        delta: bool,
    ) -> Tensor:
        if (layer := self.recurrences.get(mixer)) is None:
            (_, heads, value_size), (_, key_heads, key_size) = values.shape, keys.shape
            self.recurrences[mixer] = Recurrence(heads, key_heads, key_size, value_size, delta)
            return values
        inputs = torch.cat([keys.flatten(1), values.flatten(1), decays.float(), rates], 1)
        output = self._backend.scan(queries, inputs, layer, batch)
        layer.recent[batch.recent] = inputs
        return output


def _describe(conv: nn.Conv1d, activation: str | None) -> Convolution:
    if conv.kernel_size[0] > MAX_CONVOLUTION_TAPS or conv.dilation != (1,) or activation not in (None, "silu", "swish"):
        raise UnsupportedModelError("its convolution is of an unusual kind")
    return Convolution(conv.weight[:, 0].T.contiguous(), conv.bias, activation is not None)


def _rebind(mixer: nn.Module, functions: dict[str, Callable[..., Any]]) -> None:
    """Change what these global names mean in this one module's `forward`. Its class is untouched."""
    stock = inspect.unwrap(type(mixer).forward)
    if CONVOLUTION_FUNCTION not in stock.__code__.co_names:
        raise UnsupportedModelError(
            f"its {type(mixer).__name__} does not convolve with transformers' `{CONVOLUTION_FUNCTION}`"
        )
    forward = FunctionType(stock.__code__, stock.__globals__ | functions, None, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    mixer.forward = MethodType(forward, mixer)
