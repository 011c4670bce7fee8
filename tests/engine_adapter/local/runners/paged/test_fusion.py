"""A module is fused for what it computes, and a near miss is left alone."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm

from engine_adapter.local.runners.paged import fused_modules
from engine_adapter.local.runners.paged.pattern_matching import (
    match_attention,
    match_decoder_layer,
    match_mlp,
    match_norm,
)
from tests.engine_adapter.local import tiny

ALL = {"FusedDecoderLayer": 2, "FusedAttention": 2, "FusedMlp": 2, "FusedNorm": 5}
GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 6, "residual_multiplier": 0.3}


@pytest.mark.parametrize(
    ("kind", "changes", "fused"),
    [
        ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}, ALL),
        ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}, ALL),
        ("smollm3", {}, ALL),
        ("qwen3", {}, ALL),
        ("gemma3_text", {}, {"FusedAttention": 2, "FusedMlp": 2, "FusedNorm": 9}),
        ("gpt_oss", {}, {"FusedAttention": 2, "FusedNorm": 5}),
        ("phi3", {}, {"FusedMlp": 2, "FusedNorm": 5}),
        ("cohere", {}, {"FusedMlp": 2}),
    ],
)
def test_what_is_fused_gives_the_tokens_of_generate(kind, changes, fused, tmp_path):
    engine, prompt = tiny.engine(tiny.save(kind, tmp_path, tiny.model(kind, **changes))), tiny.prompt(20)
    kinds = [type(module) for module in engine.runner.network.modules()]
    assert Counter(each.__name__ for each in kinds if each.__module__ == fused_modules.__name__) == fused
    assert tiny.complete(engine, [prompt], 8) == [tiny.generate(tiny.reference(tmp_path), prompt, 8)]


class Centred(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class EpsilonOutsideTheRoot(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class Gated(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class Clamped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x).clamp(max=100)) * self.up_proj(x))


class Parallel(LlamaDecoderLayer):
    def forward(self, x, **options):
        return x + self.self_attn(self.input_layernorm(x), **options)[0] + self.mlp(self.post_attention_layernorm(x))


def test_near_misses_are_left_alone():
    config = tiny.model("llama").config
    assert (
        match_norm(LlamaRMSNorm(48))
        and match_mlp(LlamaMLP(config))
        and match_decoder_layer(LlamaDecoderLayer(config, 0))
    )
    assert [match_norm(kind(48)) for kind in (Centred, EpsilonOutsideTheRoot, Gated)] == [None] * 3
    assert (match_mlp(Clamped(config)), match_decoder_layer(Parallel(config, 0))) == (None, None)
    config.hidden_act = "gelu"  # The exact one, which is within 0.001 of ours.
    assert match_mlp(LlamaMLP(config)) is None


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("ministral3", {}), ("olmo", {"clip_qkv": 8.0}), ("glm", {}), ("olmo2", {})],
    ids=["scaled at late positions", "clipped", "neighbours rotate", "a norm across heads"],
)
def test_attention_that_differs_is_left_alone(kind, changes):
    assert match_attention(tiny.model(kind, **changes).model.layers[0].self_attn, tiny.COMMON["head_dim"]) is None


def test_matching_reads_no_weight_and_draws_no_global_random_number():
    layer = tiny.model("qwen3").to("meta", torch.bfloat16).model.layers[0]
    state = torch.get_rng_state()
    assert match_norm(layer.input_layernorm) and match_mlp(layer.mlp) and match_attention(layer.self_attn, 16)
    assert torch.equal(state, torch.get_rng_state())
