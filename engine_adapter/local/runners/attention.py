"""Paged attention under a stock transformers model, through `AttentionInterface`.

A layer is described at its first call, from the arguments that the model passes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from engine_adapter.local.runners.batch import Batch
from engine_adapter.local.runners.latent import Expansion
from engine_adapter.local.runners.layers import Layer, UnfitError

NAME = "tokensieve"


def use_paged_attention(config: Any) -> None:
    config._attn_implementation = NAME


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, head, token, head size], and returns [1, token, head, head size]."""
    batch = Batch.among(options)
    expansion: Expansion | None = getattr(module, "expansion", None)
    queries = expansion.absorb(query[0]) if expansion else query[0].transpose(0, 1).contiguous()
    if (layer := batch.layers.get(module)) is None:
        batch.layers[module] = _describe(module, query, key, value, attention_mask, options)
        mixed = queries[..., : value.shape[-1]]
    elif not layer.cache.numel():
        raise UnfitError("it attends more than once in a layer")
    else:
        layer.cache.index_copy_(1, batch.slots_of(layer), key[0] if expansion else torch.cat([key[0], value[0]]))
        mixed = batch.backend.attend(queries, layer, batch)
    return (expansion.expand(mixed) if expansion else mixed)[None], None


def _describe(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Layer:
    if mask is not None or options.get("position_bias") is not None or not getattr(module, "is_causal", True):
        raise UnfitError("its attention has a mask or bias of its own")
    latent = value.shape[-1] if hasattr(module, "expansion") else 0
    if key.shape != value.shape and not latent:
        raise UnfitError("its keys and values differ in size")
    return Layer(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_size=key.shape[-1],
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=options.get("sliding_window") or None,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        latent=latent,
    )


AttentionInterface.register(NAME, _attention)
