"""Paged attention under a stock transformers model, through `AttentionInterface`.

A survey of one token learns each layer's shape and settings from the arguments that the model passes. A model that asks
for anything else is refused here, and served by the general runner.
"""

from array import array
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from engine_adapter.local.pages import Table
from engine_adapter.local.runners.backend import Backend
from engine_adapter.local.runners.batch import Batch, Layer, lay_out, upload
from engine_adapter.local.runners.runner import Chunk

NAME = "tokensieve"


class UnfitError(Exception):
    """The paged runner does not cover this model. That is no fault."""


def check_config(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    rope = str(getattr(config, "rope_parameters", ""))
    if kinds:
        raise UnfitError(f"it has {', '.join(sorted(kinds))} layers")
    if not model.is_backend_compatible():
        raise UnfitError("its attention cannot be replaced")
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise UnfitError("its position encoding changes with the length")


def survey(network: nn.Module, config: Any, backend: Backend, device: torch.device) -> dict[nn.Module, Layer]:
    """Switch the network to paged attention, and describe its layers."""
    config._attn_implementation = NAME
    layout, shape = lay_out([Chunk(Table(pages=array("q", [0])), 0, array("q", [0]), 1)], 1)
    layers: dict[nn.Module, Layer] = {}
    network(Batch(upload(layout, device), shape, layers, backend, None))
    text = config.get_text_config(decoder=True)
    slides = "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(text, "sliding_window", None) and not any(layer.window for layer in layers.values()):
        raise UnfitError("its sliding window is only in its attention mask")
    if not layers:
        raise UnfitError("its attention cannot be replaced")
    return layers


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, head, token, head size], and returns [1, token, head, head size]."""
    if (batch := options.get("batch")) is None:
        raise UnfitError("its layers drop the arguments that they do not know")
    queries = query[0].transpose(0, 1).contiguous()
    if (layer := batch.layers.get(module)) is None:
        batch.layers[module] = _describe(module, query, key, value, attention_mask, options)
        return queries[None], None
    if not layer.cache.numel():
        raise UnfitError("it attends more than once in a layer")
    layer.cache.index_copy_(1, batch.slots, torch.cat([key[0], value[0]]))
    return batch.backend.attend(queries, layer, batch)[None], None


def _describe(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Layer:
    if mask is not None or options.get("position_bias") is not None or not getattr(module, "is_causal", True):
        raise UnfitError("its attention has a mask or bias of its own")
    if key.shape != value.shape:
        raise UnfitError("its keys and values differ in size")
    _, heads, _, head_size = query.shape
    return Layer(
        heads=heads,
        kv_heads=key.shape[1],
        head_size=head_size,
        scale=options.get("scaling") or head_size**-0.5,
        window=options.get("sliding_window") or None,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )


AttentionInterface.register(NAME, _attention)
