"""Tiny checkpoints with an MTP head under the names that its family's real checkpoints use."""

import re

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.engine_adapter.local import tiny

QWEN = {
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
    "mtp_block": "mtp.layers.0",
}
DEEPSEEK = {
    "eh_proj": "model.layers.{depth}.eh_proj",
    "enorm": "model.layers.{depth}.enorm",
    "hnorm": "model.layers.{depth}.hnorm",
    "post_norm": "model.layers.{depth}.shared_head.norm",
    "mtp_block": "model.layers.{depth}",
}
NAMES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN,
    "qwen3_next": QWEN,
    "glm4_moe_lite": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
}


def new_head(model):
    """transformers' `MtpModel` with random weights. As in a real checkpoint, the config does not mention it."""
    config = model.config
    model.config = type(config).from_dict(config.to_dict())
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types, model.config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
    model.config._attn_implementation, model.config._experts_implementation = "eager", "eager"
    own = {name: weight.clone() for name, weight in model.state_dict().items()}
    torch.manual_seed(1)
    head = MtpModel(model, 1).eval()
    model.config = config
    model.load_state_dict(own)
    for weight in head.layers.parameters():
        weight.data = torch.randn_like(weight) * 0.1 + (weight.data if weight.ndim == 1 else 0)
    return head


def run(head, hidden, ids):
    """From the model's hidden states for `ids`, the head's guess at each of them but the first."""
    positions = torch.arange(ids.shape[1] - 1)[None]
    return head.forward_layer(0, hidden[:, :-1], positions, None, input_ids=ids[:, 1:])


def add_head(folder, head, names, depth):
    weights = load_file(folder / "model.safetensors")
    for name, weight in head.layers[0].state_dict().items():
        part, rest = name.split(".", 1)
        weights |= _by_expert(f"{names[part].format(depth=depth)}.{rest}", weight)
    save_file(
        {name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def save(kind, folder, model, head):
    return add_head(tiny.save(kind, folder, model), head, NAMES[kind], model.config.num_hidden_layers)


def _by_expert(name, weight):
    if not (stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
        return {name: weight}
    parts = stacked[2].split("_")
    return {
        f"{stacked[1]}.{expert}.{part}_proj.weight": matrix
        for expert, joined in enumerate(weight)
        for part, matrix in zip(parts, joined.chunk(len(parts)), strict=True)
    }
