"""The models that the real servers serve, and their files."""

import json
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from tests.engine_adapter.gguf_model import add_vocabulary
from tests.outside import TOOL_CALLER

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"]
SPARE_TOKEN, HARMONY_CALL_END = b"<|reserved_special_token_20|>", b"<|call|>"
"""A scripted model has this token, but its settings do not name it as an end."""
WIDTH = 32
CONTEXT_LENGTH = 4096


@dataclass(frozen=True)
class Model:
    source: str
    """The checkpoint that it comes from."""
    format: str
    reasons: bool
    """Whether the server gets a reasoning parser."""
    template: str | None = None
    """A file in templates/. Such a model has only the checkpoint's tokenizer, and always needs a script."""

    @property
    def name(self):
        return Path(self.template).stem if self.template else Path(self.source).name

    def download(self, weights):
        patterns = [*TOKENIZER_FILES, "config.json", "*.jinja", *(["model*.safetensors*"] if weights else [])]
        return Path(snapshot_download(self.source, allow_patterns=patterns))


GRANITE = Model(TOOL_CALLER, "hermes", reasons=False)
SMOLLM3 = Model("HuggingFaceTB/SmolLM3-3B", "hermes", reasons=True)
JSON_CALLER = Model(SMOLLM3.source, "hermes", reasons=True, template="hermes.jinja")
TAG_CALLER = Model(SMOLLM3.source, "qwen-xml", reasons=True, template="qwen-xml.jinja")


def write_weightless(model, folder):
    """The model's tokenizer and template, around a one-layer Llama."""
    source = model.download(weights=False)
    folder.mkdir()
    for name in TOKENIZER_FILES:
        (folder / name).write_bytes((source / name).read_bytes().replace(SPARE_TOKEN, HARMONY_CALL_END))
    template = Path(__file__).with_name("templates") / model.template if model.template else None
    (folder / "chat_template.jinja").symlink_to(template or source / "chat_template.jinja")
    real = json.loads((source / "config.json").read_text())
    config = {key: real[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")} | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "max_position_embeddings": CONTEXT_LENGTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_weightless_gguf(folder):
    """What `write_weightless` wrote, for llama.cpp. Every weight is zero."""
    path = folder / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_context_length(CONTEXT_LENGTH)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_pre("smaug-bpe")  # Llama 3's way to split words, with no BOS.
    add_vocabulary(writer, folder)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (WIDTH, WIDTH) for name in matrices}
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), WIDTH)
    shapes["token_embd"] = json.loads((folder / "config.json").read_text())["vocab_size"], WIDTH
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
