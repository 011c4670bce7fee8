"""Puts our attention and recurrences under a stock model, and learns its layers from a pass over one token.

A model that asks for anything else is refused here, and served by the general runner.
"""

from array import array
from typing import Any

import torch
from torch import nn

from engine_adapter.local.cache.pages import PageTable
from engine_adapter.local.runners.base import Chunk
from engine_adapter.local.runners.paged.attention_hook import use_paged_attention
from engine_adapter.local.runners.paged.batch import Batch, lay_out, upload
from engine_adapter.local.runners.paged.compute_backend import ComputeBackend
from engine_adapter.local.runners.paged.latent import keep_latents
from engine_adapter.local.runners.paged.layers import AttentionLayer, UnsupportedModelError
from engine_adapter.local.runners.paged.mixers import Mixers

SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "mlp", "moe"}


def check_config(model: Any) -> None:
    """Refuse a model whose config already shows that it does not fit. This does not modify the model."""
    config = model.config.get_text_config(decoder=True)
    rope = str(getattr(config, "rope_parameters", ""))
    kinds = set(_layer_types(config))
    if kinds - SUPPORTED_LAYER_TYPES:
        raise UnsupportedModelError(f"it has {', '.join(sorted(kinds - SUPPORTED_LAYER_TYPES))} layers")
    # Few hybrids claim that their attention can be replaced, so `discover_layers` finds out by trying.
    if not (model.is_backend_compatible() or kinds >= {"linear_attention", "full_attention"}):
        raise UnsupportedModelError("its attention cannot be replaced")
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise UnsupportedModelError("its position encoding changes with the length")


def discover_layers(
    network: nn.Module, config: Any, backend: ComputeBackend, dtype: torch.dtype, device: torch.device
) -> tuple[dict[nn.Module, AttentionLayer], Mixers]:
    """Return the network's attention layers and its mixers. This modifies the network for good."""
    use_paged_attention(config)
    keep_latents(network, dtype, device)
    mixers = Mixers(network, backend)
    layout, shape = lay_out([Chunk(PageTable(pages=array("q", [0])), 0, array("q", [0]), 1)], 1)
    layers: dict[nn.Module, AttentionLayer] = {}
    network(Batch(upload(layout, device), shape, layers, None))
    attention: Any
    for attention in layers:
        attention.compute_backend = backend  # The attention hook is one function for all runners, and reads it here.

    # A window that the model applies only through its mask would be lost, since our attention takes no mask.
    text = config.get_text_config(decoder=True)
    slides = "sliding_attention" in (_layer_types(text) or ["sliding_attention"])
    if slides and getattr(text, "sliding_window", None) and not any(layer.window for layer in layers.values()):
        raise UnsupportedModelError("its sliding window is only in its attention mask")
    if len(mixers.recurrences) < _layer_types(text).count("linear_attention"):
        raise UnsupportedModelError("its recurrent layers are neither gated delta nets nor Mamba 2")
    if not layers:
        raise UnsupportedModelError("its attention cannot be replaced")
    return layers, mixers


def _layer_types(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())
