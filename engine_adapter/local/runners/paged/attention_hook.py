"""Puts paged attention under a stock transformers model, through `AttentionInterface`.

A layer's first call, which `layer_discovery` makes, only records its shape and options.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from engine_adapter.local.runners.paged.batch import Batch
from engine_adapter.local.runners.paged.latent import LatentExpansion
from engine_adapter.local.runners.paged.layers import AttentionLayer, UnsupportedModelError

IMPLEMENTATION_NAME = "tokensieve"


def use_paged_attention(config: Any) -> None:
    set_attention(config, IMPLEMENTATION_NAME)


def set_attention(config: Any, name: str) -> None:
    """Make the modules with this config call the function that is registered under `name`.

    The attribute is private to transformers. Its public setter works only on a whole model, and not on one module.
    """
    if not hasattr(config, "_attn_implementation"):  # Otherwise the assignment would silently do nothing.
        raise AttributeError("transformers' configs no longer have `_attn_implementation`")
    config._attn_implementation = name


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, head, token, head size], and returns [1, token, head, head size]."""
    batch = Batch.from_kwargs(options)
    expansion: LatentExpansion | None = getattr(module, "expansion", None)
    queries = expansion.absorb(query[0]) if expansion else query[0].transpose(0, 1).contiguous()
    if (layer := batch.layers.get(module)) is None:
        batch.layers[module] = _describe(module, query, key, value, attention_mask, options)
        mixed = queries[..., : value.shape[-1]]
    elif not layer.cache.numel():
        raise UnsupportedModelError("it attends more than once in a layer")
    else:
        layer.cache.index_copy_(1, batch.slot_mapping(layer), key[0] if expansion else torch.cat([key[0], value[0]]))
        mixed = module.compute_backend.attend(queries, layer, batch)
    return (expansion.expand(mixed) if expansion else mixed)[None], None


def _describe(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> AttentionLayer:
    if mask is not None or options.get("position_bias") is not None or not getattr(module, "is_causal", True):
        raise UnsupportedModelError("its attention has a mask or bias of its own")
    latent = value.shape[-1] if hasattr(module, "expansion") else 0
    if key.shape != value.shape and not latent:
        raise UnsupportedModelError("its keys and values differ in size")
    return AttentionLayer(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_size=key.shape[-1],
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=options.get("sliding_window") or None,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        latent=latent,
    )


AttentionInterface.register(IMPLEMENTATION_NAME, _attention)
