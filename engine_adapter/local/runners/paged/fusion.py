"""Swaps a model's modules for faster ones, in place.

A module is swapped only if `pattern_matching` finds that it computes the same, whatever its family. Any other module
stays, and still gets paged attention and the fast matrix products.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from engine_adapter.local.runners.paged.compute_backend import ComputeBackend
from engine_adapter.local.runners.paged.fused_modules import FusedAttention, FusedDecoderLayer, FusedMlp, FusedNorm
from engine_adapter.local.runners.paged.layers import AttentionLayer
from engine_adapter.local.runners.paged.linear import FbgemmLinear, LinearFactory
from engine_adapter.local.runners.paged.pattern_matching import (
    match_attention,
    match_decoder_layer,
    match_mlp,
    match_norm,
)


def fuse(
    network: nn.Module, layers: dict[nn.Module, AttentionLayer], backend: ComputeBackend, make_linear: LinearFactory
) -> None:
    _swap_children(network, layers, backend, make_linear)
    if make_linear is FbgemmLinear:
        linears = [module for module in network.modules() if isinstance(module, FbgemmLinear)]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(FbgemmLinear.pack, linears))
        _upcast(network)


def _swap_children(
    parent: nn.Module, layers: dict[nn.Module, AttentionLayer], backend: ComputeBackend, make_linear: LinearFactory
) -> None:
    # Only the names are listed, so that each module's weights are freed as soon as it is replaced.
    for name in [name for name, _ in parent.named_children()]:
        if (faster := _fused_module(getattr(parent, name), layers, backend, make_linear)) is not None:
            setattr(parent, name, faster)
        else:
            _swap_children(getattr(parent, name), layers, backend, make_linear)


def _fused_module(
    module: nn.Module, layers: dict[nn.Module, AttentionLayer], backend: ComputeBackend, make_linear: LinearFactory
) -> nn.Module | None:
    """A faster module that computes the same as `module`, or None."""
    if type(module) is nn.Linear:
        return make_linear([module])
    if hasattr(module, "is_transposed"):  # transformers sets this attribute on every module of experts.
        return backend.experts(module)
    if (layer := layers.get(module)) and (attention := match_attention(module, layer.head_size)):
        fused = FusedAttention(module, attention, layer.head_size, backend, make_linear)
        layers[fused] = layers.pop(module)
        return fused
    if norm := match_norm(module):
        return FusedNorm(module, norm, backend)
    if mlp := match_mlp(module):
        return FusedMlp(module, mlp, backend, make_linear)
    if block := match_decoder_layer(module):
        _swap_children(module, layers, backend, make_linear)
        return FusedDecoderLayer(module, block) if isinstance(module.self_attn, FusedAttention) else module
    return None


def _upcast(network: nn.Module) -> None:
    """Compute in float32 around the products. An embedding is large, so only the rows looked up are converted."""
    for module in network.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _ids, rows: rows.float())
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
