"""Swaps a model's modules for faster ones, in place.

Only families whose code is known to match are fused. Any other model keeps its own modules, and still gets paged
attention and the fast matrix products.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args

import torch
from torch import nn

from engine_adapter.local.runners.backend import Activation, Backend
from engine_adapter.local.runners.batch import Layer
from engine_adapter.local.runners.linear import Join, Widening
from engine_adapter.local.runners.modules import Attention, Block, GatedMlp, Norm

PLAIN_LAYERS = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "glm4_moe")
"""Families whose decoder layer is a `Block`."""
FAMILIES = (*PLAIN_LAYERS, "gemma2", "gemma3", "gpt_oss")


def fuse(network: nn.Module, layers: dict[nn.Module, Layer], backend: Backend, join: Join) -> None:
    _swap_children(network, layers, backend, join)
    if join is Widening:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(Widening.pack, [module for module in network.modules() if isinstance(module, Widening)]))
        _widen(network)


def _swap_children(parent: nn.Module, layers: dict[nn.Module, Layer], backend: Backend, join: Join) -> None:
    # By name, so that each module's weights are freed as soon as it is replaced.
    for name in [name for name, _ in parent.named_children()]:
        if (faster := _faster(getattr(parent, name), layers, backend, join)) is not None:
            setattr(parent, name, faster)
        else:
            _swap_children(getattr(parent, name), layers, backend, join)


def _faster(module: Any, layers: dict[nn.Module, Layer], backend: Backend, join: Join) -> nn.Module | None:
    kind = type(module)
    if kind is nn.Linear:
        return join([module])
    quantised = any(name.endswith("_proj") and type(child) is not nn.Linear for name, child in module.named_children())
    family = kind.__module__.removeprefix("transformers.models.").partition(".")[0]
    if family not in FAMILIES or quantised:
        return None
    if kind.__name__.endswith("DecoderLayer") and family in PLAIN_LAYERS:
        _swap_children(module, layers, backend, join)
        return Block(module) if isinstance(module.self_attn, Attention) else module
    if module in layers:
        attention = Attention(module, join)
        layers[attention] = layers.pop(module)
        return attention
    if kind.__name__.endswith("RMSNorm"):
        return Norm(module, backend)
    if kind.__name__.endswith("Experts"):
        return backend.experts(module)
    if hasattr(module, "gate_proj"):
        activation = getattr(module.config, "hidden_activation", None) or module.config.hidden_act
        return GatedMlp(module, activation, backend, join) if activation in get_args(Activation) else None
    return None


def _widen(network: nn.Module) -> None:
    """Compute in float32 around the products. An embedding is large, so only the rows looked up are widened."""
    for module in network.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _ids, rows: rows.float())
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
