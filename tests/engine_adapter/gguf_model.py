"""Converts a checkpoint to the GGUF that llama.cpp and Ollama load.

It knows SmolLM2, which is a plain Llama, and the Granite 4 models with no Mamba layer, which add four scales to one.
"""

import json
import os
import zlib
from fnmatch import fnmatch
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

from tests.outside import ROOT

FIRST_SPARE_ID = 3
"""SmolLM2 has 14 control tokens from here on that chat never uses."""

FAMILIES = {"llama": ("llama", "smollm"), "granitemoehybrid": ("granite", "dbrx")}
"""For each model type, llama.cpp's names for its architecture and for the way that it splits text into words."""


def gguf_of(model, markers=(), precision="Q8_0"):
    """The path of `model` in Q8_0 or F16, converted once. `markers` take the place of its spare control tokens."""
    variant = f"-{zlib.crc32(repr(markers).encode()):08x}" if markers else ""
    variant += "" if precision == "Q8_0" else f"-{precision}"
    path = ROOT / ".tools" / "models" / f"{model.rpartition('/')[2]}{variant}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "merges.txt", "model.safetensors"])
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        _convert(Path(folder), unfinished, markers, precision)
        unfinished.rename(path)
    return path


def _convert(folder, path, markers, precision):
    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    architecture, word_splitter = FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_pre(word_splitter)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision}"])
    writer.add_rope_dimension_count(head_size)
    for key, add in {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rope_theta": writer.add_rope_freq_base,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "vocab_size": writer.add_vocab_size,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }.items():
        if key in config:
            add(config[key])
    add_vocabulary(writer, folder, markers)
    _add_weights(writer, folder, config["num_hidden_layers"], head_size, precision)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer, folder, markers=()):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    texts = {id: text for text, id in tokenizer["model"]["vocab"].items()}
    texts |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts |= dict(enumerate(markers, FIRST_SPARE_ID))
    kinds = {token["id"]: _kind_of(token) for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([texts[id] for id in range(len(texts))])
    writer.add_token_types([kinds.get(id, gguf.TokenType.NORMAL) for id in range(len(texts))])
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token["bos"] = False
    special.add_to_gguf(writer)


def _kind_of(added_token):
    # llama.cpp's converter also takes whatever is spelled like a control token for one.
    is_control = added_token["special"] or fnmatch(added_token["content"], "<|*|>")
    return gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED


def _add_weights(writer, folder, layers, head_size, precision):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    # transformers rotates the two halves of a head against each other; llama.cpp rotates neighbouring rows.
    neighbours = np.arange(head_size).reshape(2, -1).T.ravel()
    for key, weight in _llama_weights(folder):
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.reshape(-1, head_size, weight.shape[1])[:, neighbours].reshape(weight.shape)
        kind = gguf.GGMLQuantizationType[precision if weight.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(key, [".weight"]), gguf.quantize(weight, kind), raw_dtype=kind)


def _llama_weights(folder):
    """Each weight under its name in a Llama. Granite stores the gate and the up projection as one matrix."""
    with safe_open(folder / "model.safetensors", "numpy") as weights:
        for key in weights.keys():  # noqa: SIM118 (not a dict)
            weight = weights.get_tensor(key).astype(np.float32)
            if "shared_mlp.input_linear" in key:
                for name, half in zip(("mlp.gate_proj", "mlp.up_proj"), np.split(weight, 2), strict=True):
                    yield key.replace("shared_mlp.input_linear", name), half
            else:
                yield key.replace("shared_mlp.output_linear", "mlp.down_proj"), weight
