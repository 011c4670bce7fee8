"""The private and undocumented names of torch and transformers that the engine uses are still there.

Some of them only select a fast path, so losing one would otherwise show as a slower engine.
"""

import inspect
import logging
from pkgutil import resolve_name

import pytest
import torch
from transformers import PreTrainedConfig
from transformers.modeling_layers import MtpModel

from engine_adapter.local.runners.paged import attention_hook
from tests.engine_adapter.local import tiny


@pytest.mark.parametrize(
    "name",
    [
        "torch:_C._cuda_endAllocateToPool",
        "torch:ops.mkldnn._reorder_linear_weight",
        "torch:ops.mkldnn._linear_pointwise",
        "torch:ops.quantized.linear_prepack_fp16",
        "torch:ops.quantized.linear_dynamic_fp16",
    ],
)
def test_torch_has_the_operation(name):
    if "mkldnn" in name and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    assert callable(resolve_name(name))


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("lfm2", "causal_conv1d_forward"),
        ("qwen3_5_text", "torch_chunk_gated_delta_rule"),
        ("nemotron_h", "mamba2_scan_forward"),
    ],
)
def test_a_mixer_calls_the_function_that_we_replace(kind, function):
    forwards = [inspect.unwrap(type(module).forward) for module in tiny.model(kind).modules()]
    assert any(function in forward.__code__.co_names for forward in forwards)


@pytest.mark.parametrize(
    ("part", "attribute"),
    [
        ("self_attn", "expand_kv"),
        *(("mlp.experts", name) for name in ("_apply_gate", "is_transposed", "has_gate", "has_post_expert_norm")),
    ],
)
def test_a_module_has_the_attribute(part, attribute):
    assert hasattr(tiny.model("deepseek_v3").model.layers[1].get_submodule(part), attribute)


def test_an_mtp_head_reads_the_models_weight_conversions():
    assert "_weight_conversions" in inspect.getsource(MtpModel.get_weight_conversions)


def test_a_config_without_attn_implementation_is_named_in_a_warning(llama, monkeypatch, caplog):
    attention_hook.use_paged_attention(PreTrainedConfig())
    set_attention = attention_hook.set_attention
    monkeypatch.setattr(attention_hook, "set_attention", lambda _config, name: set_attention(object(), name))
    with caplog.at_level(logging.WARNING):
        assert not tiny.engine(llama).runner.paged
    assert "no longer have `_attn_implementation`" in caplog.text
