"""Each family's MTP head is found, loaded and run as transformers runs it. Start-up explains one that is not."""

import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from engine_adapter.local.loading.mtp_weights import find_mtp_head, load_mtp_head
from engine_adapter.local.sequence import SamplingParams, Sequence
from tests.engine_adapter.local import heads, tiny


def with_head(kind, folder):
    model = tiny.model(kind)
    head = heads.new_head(model)
    return heads.save(kind, folder, model, head), model, head


@pytest.mark.parametrize("kind", heads.NAMES)
def test_the_head_drafts_what_transformers_drafts(kind, tmp_path):
    folder, model, head = with_head(kind, tmp_path)
    engine, sequence, drafts = tiny.engine(folder), Sequence(tiny.prompt(90), SamplingParams(12)), {}
    mtp = engine.speculator.drafters[-1]
    engine.add(sequence)
    while engine.busy:
        if engine.step() and engine.busy:
            with torch.inference_mode():
                (drafts[len(sequence.tokens)],) = mtp.propose({sequence: 1})[sequence]
    assert tiny.output(sequence) == tiny.generate(model, tiny.prompt(90), 12)
    ids = torch.tensor([sequence.tokens.tolist()])
    expected = model.lm_head(heads.run(head, model.model(ids).last_hidden_state, ids))[0].argmax(-1)
    assert len(drafts) > 8 and drafts == {length: expected[length - 2].item() for length in drafts}


@pytest.mark.parametrize("kind", ["qwen3_next", "deepseek_v3"])
def test_an_fp8_head_is_loaded_with_its_scales(kind, tmp_path):
    folder, _, head = with_head(kind, tmp_path)
    tiny.quantise(folder, quantization_config=tiny.FP8)
    assert tiny.engine(folder).speculator.drafters[-1].name == "mtp"
    model = tiny.reference(folder)
    loaded = load_mtp_head(model, find_mtp_head(folder, model.config)).layers.state_dict()
    torch.testing.assert_close(loaded, head.layers.state_dict(), rtol=1 / 16, atol=1e-4)  # FP8 keeps three bits.


def test_a_head_is_found_beside_a_multimodal_model_that_stores_its_experts_another_way(tmp_path):
    text = tiny.model("qwen3_5_moe_text")
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text.config.to_dict(), vision_config=tiny.QWEN_VISION)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path, save_original_format=False)
    tiny.tokenizer().save_pretrained(tmp_path)
    heads.add_head(tmp_path, heads.new_head(text), heads.QWEN, 2)
    assert tiny.engine(tmp_path).speculator.drafters[-1].name == "mtp"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return with_head("qwen3_5_text", tmp_path_factory.mktemp("qwen"))[0]


@pytest.mark.parametrize(
    ("options", "cause"), [({"draft_tokens": 0}, "--draft-tokens is 0"), ({"runner": "general"}, "it needs the paged")]
)
def test_start_up_says_why_a_head_goes_unused(qwen, caplog, options, cause):
    with caplog.at_level(logging.INFO):
        tiny.engine(qwen, **options)
    assert f"MTP head goes unused: {cause}" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.pop("mtp.fc.weight"), "lacks 1 of"),
        (lambda weights: weights.update({"mtp.fc.weight_scale": torch.ones(1)}), "weight_scale went unused"),
    ],
    ids=["a missing weight", "an unknown quantisation"],
)
def test_a_head_that_cannot_be_loaded_leaves_the_model_paged(tmp_path, caplog, change, cause):
    weights = load_file(file := with_head("qwen3_5_text", tmp_path)[0] / "model.safetensors")
    change(weights)
    save_file(weights, file, {"format": "pt"})
    engine = tiny.engine(tmp_path)
    assert engine.runner.paged and "mtp" not in [drafter.name for drafter in engine.speculator.drafters]
    assert "MTP head goes unused" in caplog.text and cause in caplog.text
