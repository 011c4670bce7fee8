"""Tiny checkpoints with random weights, and what transformers itself makes of them."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from engine_adapter.local.loading.startup import start
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.runners.paged.self_test import TEXT
from engine_adapter.local.sequence import SamplingParams, Sequence

EOS, CALL_END, THINK, UNTHINK, CALL = range(5)
SPECIAL = ["<|end|>", "<|call|>"]
ADDED = ["<think>", "</think>", "[CALL]"]
WIDTH = 384
"""The models' vocabulary, padded past the tokenizer's as real ones are."""
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant:"

COMMON = {
    "vocab_size": WIDTH,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
ALTERNATING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}
PAGED = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"use_sliding_window": True, **ALTERNATING},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.2, "embedding_multiplier": 3.0},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, **ALTERNATING},
    "gemma3_text": {"query_pre_attn_scalar": 4, **ALTERNATING},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **ALTERNATING},
    "glm4_moe": {"n_routed_experts": 4, "use_qk_norm": True, "attention_bias": True, **EXPERTS},
    # These keep their own attention modules.
    "phi3": {},
    "olmo2": {},
    "gpt2": {},
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 20}
LATENT |= {"num_key_value_heads": 6, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, **EXPERTS}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
}
QWEN_EXPERTS = {"num_experts": 4, "shared_expert_intermediate_size": 24, **EXPERTS}
HYBRID = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS,
    "qwen3_next": DELTA_NET | QWEN_EXPERTS,
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_heads": 6,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "shared_intermediate_size": 24,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 24,
        **EXPERTS,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4, **EXPERTS},
}
PAGED |= HYBRID | {
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1},
    "glm4_moe_lite": LATENT,
    "gemma4_text": {"global_head_dim": 16, "hidden_size_per_layer_input": 0, **ALTERNATING},
}
GENERAL = {"mamba": {}, "bloom": {}, "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1}}


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=360, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    ordinary = backend.get_vocab()
    vocab = {token: id for id, token in enumerate([*SPECIAL, *ADDED, *sorted(ordinary, key=ordinary.get)])}
    backend.model = models.BPE(vocab, [tuple(pair) for pair in json.loads(backend.to_str())["model"]["merges"]])
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(ADDED)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL[0], chat_template=TEMPLATE)


def model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **COMMON | (PAGED | GENERAL).get(kind, {}) | changes)
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    # Norms and biases start as ones and zeros, which would hide a mistake in applying them.
    for parameter in built.parameters():
        if parameter.ndim == 1:
            parameter += torch.randn_like(parameter) * 0.2
    # Recurrent states start out forgetting within a token or two, which would hide a mistake in keeping them.
    for name, parameter in built.named_parameters():
        if name.endswith("A_log"):
            parameter -= 5
    return built


def near_copy(kind):
    """A draft model that is often right."""
    built = model(kind)
    for parameter in built.parameters():
        parameter += torch.randn_like(parameter) * 0.01
    return built


def save(kind, folder, built=None):
    (built or model(kind)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_with_mtp(folder, *, faithful):
    """A GLM-4 MoE with an MTP layer. Random heads are never right, so a faithful one is built to be right often.

    With weak layers the next token depends mostly on the last one, and a head that passes the embedding on knows it.
    """
    built = model("glm4_moe", num_hidden_layers=3)
    if faithful:
        for name, parameter in built.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "down_proj")):
                parameter *= 0.01
    save("glm4_moe", folder, built)
    weights, size = load_file(folder / "model.safetensors"), COMMON["hidden_size"]
    passing = torch.cat([torch.eye(size) * 0.2, torch.randn(size, size) * 0.002], 1)
    weights |= {
        "model.layers.2.enorm.weight": torch.ones(size),
        "model.layers.2.hnorm.weight": torch.ones(size),
        "model.layers.2.eh_proj.weight": passing if faithful else torch.randn(size, 2 * size) * 0.2,
        "model.layers.2.shared_head.norm.weight": weights["model.norm.weight"].clone(),
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    built.config.num_hidden_layers = 2
    built.config.save_pretrained(folder)
    return folder


def quantise(folder, suffix="_scale_inv", **config):
    """Store each projection as FP8 with a scale for each block of 8 by 8, as DeepSeek and Qwen do."""
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        blocks = weights[name].unflatten(1, (-1, 8)).unflatten(0, (-1, 8))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scales).view_as(weights[name]).to(torch.float8_e4m3fn)
        weights[name + suffix] = scales[:, 0, :, 0].contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | config))
    return folder


def options(folder, **changes):
    return EngineOptions(**{"model": str(folder), "device": "cpu", "dtype": "float32", "cache_tokens": 1024} | changes)


def engine(folder, **changes):
    return start(options(folder, **changes), folder)[0]


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")


def generate(built, prompt, count, **settings):
    ids = torch.tensor([prompt], device=built.device)
    mask = torch.ones_like(ids)
    output = built.generate(ids, attention_mask=mask, max_new_tokens=count, eos_token_id=None, **settings)
    return output[0, len(prompt) :].tolist()


def prompt(length, seed=0):
    return torch.randint(5, 360, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def finish(engine, sequences):
    """Run to the end, and return each sequence's steps as lists of tokens."""
    steps = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        engine.add(sequence)
    while engine.busy:
        for update in engine.step():
            assert update.error is None, update.error
            steps[update.sequence].append(update.tokens)
    return list(steps.values())


def output(sequence):
    return sequence.tokens[sequence.prompt_length :].tolist()


def complete(engine, prompts, count, **settings):
    sequences = [Sequence(each, SamplingParams(count, **settings)) for each in prompts]
    finish(engine, sequences)
    return [output(sequence) for sequence in sequences]


def counted(engine, name, **labels):
    return engine.metrics.registry.get_sample_value(f"tokensieve_engine_{name}_total", labels) or 0
