"""Puts our attention and recurrences under a stock model, and learns its layers from a pass over one token.

A model that asks for anything else is refused here, and served by the general runner.
"""

from array import array
from typing import Any

import torch
from torch import nn

from engine_adapter.local.pages import Table
from engine_adapter.local.runners.attention import use_paged_attention
from engine_adapter.local.runners.backend import Backend
from engine_adapter.local.runners.batch import Batch, lay_out, upload
from engine_adapter.local.runners.latent import keep_latents
from engine_adapter.local.runners.layers import Layer, UnfitError
from engine_adapter.local.runners.mixers import Mixers
from engine_adapter.local.runners.runner import Chunk

COVERED = {"full_attention", "sliding_attention", "linear_attention", "conv", "mlp", "moe"}


def check_config(model: Any) -> None:
    """What can be told before the model is changed."""
    config = model.config.get_text_config(decoder=True)
    rope = str(getattr(config, "rope_parameters", ""))
    kinds = set(_layer_types(config))
    if kinds - COVERED:
        raise UnfitError(f"it has {', '.join(sorted(kinds - COVERED))} layers")
    # Few hybrids claim that their attention can be replaced. The survey finds out.
    if not (model.is_backend_compatible() or kinds >= {"linear_attention", "full_attention"}):
        raise UnfitError("its attention cannot be replaced")
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise UnfitError("its position encoding changes with the length")


def survey(
    network: nn.Module, config: Any, backend: Backend, dtype: torch.dtype, device: torch.device
) -> tuple[dict[nn.Module, Layer], Mixers]:
    use_paged_attention(config)
    keep_latents(network, dtype, device)
    mixers = Mixers(network)
    layout, shape = lay_out([Chunk(Table(pages=array("q", [0])), 0, array("q", [0]), 1)], 1)
    layers: dict[nn.Module, Layer] = {}
    network(Batch(upload(layout, device), shape, layers, backend, None))

    text = config.get_text_config(decoder=True)
    slides = "sliding_attention" in (_layer_types(text) or ["sliding_attention"])
    if slides and getattr(text, "sliding_window", None) and not any(layer.window for layer in layers.values()):
        raise UnfitError("its sliding window is only in its attention mask")
    if len(mixers.recurrences) < _layer_types(text).count("linear_attention"):
        raise UnfitError("its recurrent layers are neither gated delta nets nor Mamba 2")
    if not layers:
        raise UnfitError("its attention cannot be replaced")
    return layers, mixers


def _layer_types(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())
