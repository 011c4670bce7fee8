"""Finds and loads a checkpoint's multi-token prediction (MTP) head.

The head is found by the names of its weights, since configs have no common way to state that there is one.
"""

import json
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_layers import MtpModel
from transformers.modeling_utils import LoadStateDictConfig

from engine_adapter.local.loading.weights import check_weights, mtp_head_pattern

SCALE_SUFFIX = "_scale_inv"
"""The scales of an FP8 weight are stored under its name plus this suffix."""


def find_mtp_head(folder: Path, config: Any) -> dict[str, Path]:
    """The file of each of the head's weights."""
    pattern = mtp_head_pattern(config.get_text_config(decoder=True))
    found: dict[str, Path] = {}
    for file in sorted(folder.glob("*.safetensors")):
        # The model has loaded, so a file that cannot be read is a spare one, such as a Git LFS pointer.
        with suppress(SafetensorError, OSError), safe_open(file, "pt") as stored:
            found |= dict.fromkeys(filter(pattern.search, stored.keys()), file)
    return found


def load_mtp_head(model: Any, files: dict[str, Path]) -> Any:
    """Load a one-layer `MtpModel`. FP8 weights are expanded here, since transformers would drop their scales."""
    _configure_one_layer(model.config.get_text_config(decoder=True))
    with torch.device("meta"):
        heads: Any = MtpModel(model, 1)
    # The embedding and the output head are the model's own, though some checkpoints repeat them.
    heads.embed_tokens = heads.shared_head = heads.rotary_emb = None
    heads.to(model.dtype)

    # The file is read because transformers drops `quantization_config` from a model that it has expanded.
    config = json.loads((next(iter(files.values())).parent / "config.json").read_text())
    block = config.get("quantization_config", {}).get("weight_block_size")
    weights = {}
    for name in files:
        if not name.endswith((SCALE_SUFFIX, "embed_tokens.weight", "shared_head.head.weight")):
            weights[name] = _read(files, name)
            if name + SCALE_SUFFIX in files:
                weights[name] = _dequantise(weights[name], _read(files, name + SCALE_SUFFIX), block).to(model.dtype)
    settings = LoadStateDictConfig(
        weight_mapping=_conversions(heads, model), device_map={"": model.device}, dtype=model.dtype
    )
    report, _ = convert_and_load_state_dict_in_model(heads, weights, settings)
    check_weights([*report.missing_keys, *(name for name, *_ in report.mismatched_keys)], report.unexpected_keys)
    return heads.eval().requires_grad_(False)


def _configure_one_layer(config: Any) -> None:
    """Where the config does not say otherwise, a head has full attention, and an MLP like the last layer's."""
    config.num_mtp_layers = 1
    usual = {
        "layer_types": ["full_attention"],
        "mlp_layer_types": (getattr(config, "mlp_layer_types", None) or [])[-1:],
    }
    for name, kinds in usual.items():
        if getattr(config, name, None) and not getattr(config, f"mtp_{name}", None):
            setattr(config, f"mtp_{name}", kinds)


def _conversions(heads: Any, model: Any) -> Any:
    """All the architecture's weight conversions, not just those that the model used: a head may need others."""
    fresh = copy(model)
    # Private to transformers, which builds the full list when this is None. If it is renamed, such a head lacks
    # weights, and start-up warns of that.
    fresh._weight_conversions = None
    return heads.get_weight_conversions(fresh)


def _read(files: dict[str, Path], name: str) -> Tensor:
    with safe_open(files[name], "pt") as stored:
        weight: Tensor = stored.get_tensor(name)
    return weight


def _dequantise(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    if not scales.is_floating_point() or weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"its weights are {weight.dtype}, with scales in {scales.dtype}")
    scales = scales.float()
    if block:  # The last block of a row or column may be short.
        rows, columns = weight.shape[-2:]
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    return weight.float() * scales
