"""Converts a SmolLM2 checkpoint, which is a plain Llama, to the GGUF that llama.cpp and Ollama load."""

import json
import os
import zlib
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

from tests.outside import ROOT

FIRST_SPARE_ID = 3
"""SmolLM2 has 14 control tokens from here on that chat never uses."""


def gguf_of(model, markers=()):
    """The path of `model` in 8 bits, converted once. `markers` take the place of its spare control tokens."""
    variant = f"-{zlib.crc32(repr(markers).encode()):08x}" if markers else ""
    path = ROOT / ".tools" / "models" / f"{model.rpartition('/')[2]}{variant}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = snapshot_download(model, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        _convert(Path(folder), unfinished, markers)
        unfinished.rename(path)
    return path


def _convert(folder, path, markers):
    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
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
    }.items():
        add(config[key])
    _add_vocabulary(writer, folder, markers)
    _add_weights(writer, folder, config["num_hidden_layers"], head_size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, folder, markers):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    texts = {id: text for text, id in tokenizer["model"]["vocab"].items()} | dict(enumerate(markers, FIRST_SPARE_ID))
    kinds = {token["id"]: gguf.TokenType.CONTROL for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts[id] for id in range(len(texts))])
    writer.add_token_types([kinds.get(id, gguf.TokenType.NORMAL) for id in range(len(texts))])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def _add_weights(writer, folder, layers, head_size):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    # transformers rotates the two halves of a head against each other; llama.cpp rotates neighbouring rows.
    neighbours = np.arange(head_size).reshape(2, -1).T.ravel()
    with safe_open(folder / "model.safetensors", "numpy") as weights:
        for key in weights.keys():  # noqa: SIM118 (not a dict)
            weight, name = weights.get_tensor(key).astype(np.float32), names.get_name(key, [".weight"])
            if key.endswith(("q_proj.weight", "k_proj.weight")):
                weight = weight.reshape(-1, head_size, weight.shape[1])[:, neighbours].reshape(weight.shape)
            kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
