"""Swaps a model's modules for faster ones, in place.

A module is swapped only if it is found to compute the same, whatever its family. Any other stays, and still gets paged
attention and the fast matrix products.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from engine_adapter.local.runners.backend import Backend
from engine_adapter.local.runners.batch import Layer
from engine_adapter.local.runners.linear import Join, Widening
from engine_adapter.local.runners.modules import Attention, Block, GatedMlp, Norm
from engine_adapter.local.runners.recognition import attention_form, block_form, mlp_form, norm_form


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


def _faster(module: nn.Module, layers: dict[nn.Module, Layer], backend: Backend, join: Join) -> nn.Module | None:
    if type(module) is nn.Linear:
        return join([module])
    if hasattr(module, "is_transposed"):  # The mark of transformers' interface for experts.
        return backend.experts(module)
    if (layer := layers.get(module)) and (attention := attention_form(module, layer.head_size)):
        fused = Attention(module, attention, layer.head_size, join)
        layers[fused] = layers.pop(module)
        return fused
    if norm := norm_form(module):
        return Norm(module, norm, backend)
    if mlp := mlp_form(module):
        return GatedMlp(module, mlp, backend, join)
    if block := block_form(module):
        _swap_children(module, layers, backend, join)
        return Block(module, block) if isinstance(module.self_attn, Attention) else module
    return None


def _widen(network: nn.Module) -> None:
    """Compute in float32 around the products. An embedding is large, so only the rows looked up are widened."""
    for module in network.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _ids, rows: rows.float())
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
