"""A checkpoint either loads as its authors meant it, or start-up says why not."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from engine_adapter.errors import EngineError
from engine_adapter.local.loading.device import choose_device
from tests.engine_adapter.local import tiny

PROMPT = tiny.prompt(33)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": (tiny.PAGED["gemma3_text"], VISION),
    "mistral3": ({"model_type": "ministral3"}, VISION),
    "qwen3_vl": ({}, tiny.QWEN_VISION | {"deepstack_visual_indexes": []}),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_model_of_a_multimodal_checkpoint_is_paged_and_its_tower_is_dropped(kind, tmp_path):
    text, vision = WRAPPERS[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=tiny.COMMON | text, vision_config=dict(vision))
    built = AutoModelForImageTextToText.from_config(config).eval()
    engine = tiny.engine(tiny.save(kind, tmp_path, built))
    assert engine.runner.paged
    assert not [module for module in engine.runner.network.modules() if "Vision" in type(module).__name__]
    assert tiny.complete(engine, [PROMPT], 12) == [tiny.generate(built, PROMPT, 12)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "modelopt"}}, "quantised with modelopt"),
        ({}, "down_proj.weight_scale went unused"),
    ],
    ids=["named in the config", "named nowhere"],
)
def test_a_quantisation_that_would_not_be_applied_is_refused(tmp_path, config, message):
    with pytest.raises(EngineError, match=message):
        tiny.engine(tiny.quantise(tiny.save("llama", tmp_path), "_scale", **config))


def test_a_spare_file_of_weights_need_not_be_readable(tmp_path):
    (tmp_path / "consolidated.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert tiny.engine(tiny.save("llama", tmp_path)).runner.paged


def test_block_fp8_is_expanded_on_a_cpu_and_start_up_says_so(tmp_path, caplog):
    engine = tiny.engine(tiny.quantise(tiny.save("llama", tmp_path), quantization_config=tiny.FP8))
    assert "cannot run fp8 weights here, so it expanded them to float32" in caplog.text
    assert tiny.complete(engine, [PROMPT], 12) == [tiny.generate(tiny.reference(tmp_path), PROMPT, 12)]


@pytest.mark.parametrize(("cuda", "cause"), [("13.0", "CUDA 13.0. The driver is too old"), (None, "without CUDA")])
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, caplog, cuda, cause):
    def init():
        raise RuntimeError("The driver is too old")

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert choose_device("auto").type == "cpu"
    assert cause in caplog.text
    with pytest.raises(ValueError, match=cause):
        choose_device("cuda")
