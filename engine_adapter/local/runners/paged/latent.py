"""Latent attention that caches the latent, and not the keys and values of every head that it expands to.

The expansion is linear. So its key half is applied to the queries instead, and its value half to the output, and all
heads attend to one shared key whose leading part is also the value.
"""

from typing import Any

import torch
from torch import Tensor, nn


class LatentExpansion(nn.Module):
    """The key half and the value half of a layer's `kv_b_proj`, for each head."""

    def __init__(self, attention: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.rank: int = attention.kv_lora_rank
        # The weights are read by applying the projection to the identity, which works for a quantised one too.
        weight = attention.kv_b_proj(torch.eye(self.rank, dtype=dtype, device=device))
        sizes = [attention.qk_nope_head_dim, attention.v_head_dim]
        keys, values = weight.view(self.rank, -1, sum(sizes)).transpose(0, 1).split(sizes, -1)
        self.keys = nn.Parameter(keys.mT.contiguous(), requires_grad=False)
        self.values = nn.Parameter(values.contiguous(), requires_grad=False)

    def absorb(self, queries: Tensor) -> Tensor:
        """Fold the key half into the queries: from [head, token, head size] to [token, head, latent + rotary]."""
        plain, rotary = queries.tensor_split([self.keys.shape[1]], -1)
        return torch.cat([(plain @ self.keys).transpose(0, 1), rotary.transpose(0, 1)], -1)

    def expand(self, mixed: Tensor) -> Tensor:
        """Apply the value half: from [token, head, latent] to [token, head, value size]."""
        return (mixed.transpose(0, 1) @ self.values).transpose(0, 1)


def keep_latents(network: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Make each layer that has transformers' `expand_kv` pass its latent to the attention function as it is."""
    layers: list[Any] = [module for module in network.modules() if hasattr(module, "expand_kv")]
    for attention in layers:
        attention.expansion = LatentExpansion(attention, dtype, device)
        attention.expand_kv = _unexpanded
        del attention.kv_b_proj


def _unexpanded(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotary], -1), latent
