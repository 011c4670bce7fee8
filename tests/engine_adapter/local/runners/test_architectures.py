"""Every architecture gives transformers' own tokens, on the runner that it is meant to get."""

import logging

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine_adapter.local.cpu.backend import CpuBackend
from engine_adapter.local.loading.checkpoint import locate
from tests.engine_adapter.local import tiny
from tests.outside import SMALL_MODEL

# One token; across a window and a page; and more than one step's worth.
PROMPTS = [tiny.prompt(length, seed=length) for length in (1, 17, 33, 300)]


@pytest.mark.parametrize("kind", tiny.PAGED | tiny.GENERAL)
def test_greedy_output_equals_generate_alone_and_in_a_batch(kind, tmp_path):
    engine = tiny.engine(tiny.save(kind, tmp_path))
    assert engine.runner.paged == (kind in tiny.PAGED)
    reference = tiny.reference(tmp_path)
    expected = [tiny.generate(reference, prompt, 12) for prompt in PROMPTS]
    assert tiny.complete(engine, PROMPTS, 12) == expected
    assert tiny.complete(engine, PROMPTS[2:3], 12) == expected[2:3]


def test_a_window_that_only_the_mask_knows_is_kept(tmp_path):
    """The window is longer than the text of the self-test, which therefore cannot see it."""
    engine = tiny.engine(tiny.save("phimoe", tmp_path, tiny.model("phimoe", sliding_window=50, num_local_experts=4)))
    assert tiny.complete(engine, PROMPTS[3:], 8) == [tiny.generate(tiny.reference(tmp_path), PROMPTS[3], 8)]


def test_the_general_runner_can_be_asked_for_and_drafts_too(llama):
    engine, prompt = tiny.engine(llama, runner="general"), tiny.prompt(6) * 3
    assert not engine.runner.paged
    assert tiny.complete(engine, [prompt], 80) == [tiny.generate(tiny.reference(llama), prompt, 80)]
    biased = tiny.complete(engine, [prompt], 20, logit_bias={7: 100})
    assert biased == [[7] * 20]
    assert tiny.counted(engine, "accepted_draft_tokens", drafter="lookup") > 10


def test_a_real_model_equals_generate_in_float32():
    folder = locate(SMALL_MODEL)
    tokenizer, reference = AutoTokenizer.from_pretrained(folder), tiny.reference(folder)
    texts = ["The capital of France is", "Say it again: one two three four five. One two three four five. One two"]
    prompts = [tokenizer.encode(text) for text in texts]
    expected = [tiny.generate(reference, prompt, 12) for prompt in prompts]
    engine = tiny.engine(folder)
    assert tiny.complete(engine, prompts, 12) == expected
    assert tiny.complete(engine, prompts[:1], 12) == expected[:1]
    assert tiny.counted(engine, "accepted_draft_tokens", drafter="lookup") > 0


@pytest.fixture
def without_bfloat16_instructions(monkeypatch):
    abilities = torch.cpu.get_capabilities()
    if not abilities.get("avx2"):
        pytest.skip("this CPU has no packed float16 kernel")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**abilities, "avx512_bf16": False})


@pytest.mark.usefixtures("without_bfloat16_instructions")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma3_text", "phi3", "qwen3_5_text", "lfm2"])
def test_16_bit_weights_under_float32_arithmetic_decode_as_float32_does(kind, tmp_path):
    engine = tiny.engine(tiny.save(kind, tmp_path, tiny.model(kind).bfloat16()), dtype="auto")
    assert engine.runner.paged and engine.runner.dtype == torch.float32
    assert tiny.complete(engine, PROMPTS[2:3], 20) == [tiny.generate(tiny.reference(tmp_path), PROMPTS[2], 20)]


@pytest.mark.usefixtures("without_bfloat16_instructions")
def test_experts_stay_in_16_bits(tmp_path):
    engine = tiny.engine(tiny.save("gpt_oss", tmp_path, tiny.model("gpt_oss").bfloat16()), dtype="auto")
    assert engine.runner.paged and engine.runner.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "kind", ["llama", "qwen3", "gemma2", "gpt_oss", "glm4_moe", "qwen3_next", "nemotron_h", "deepseek_v3"]
)
def test_16_bit_arithmetic_passes_the_self_test(kind, dtype, tmp_path):
    runner = tiny.engine(tiny.save(kind, tmp_path), dtype=dtype).runner
    assert runner.paged and runner.dtype == getattr(torch, dtype)


@pytest.mark.parametrize("broken", [lambda _, queries, *rest: queries, lambda *_: 1 / 0], ids=["wrong", "raising"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_broken_fast_path_is_reported_and_the_general_runner_serves(llama, monkeypatch, caplog, broken, dtype):
    monkeypatch.setattr(CpuBackend, "attend", broken)
    with caplog.at_level(logging.WARNING):
        engine = tiny.engine(llama, dtype=dtype, draft_tokens=0)
    assert not engine.runner.paged
    assert "failed its self-test" in caplog.text
    reference = AutoModelForCausalLM.from_pretrained(llama, dtype=dtype)
    assert tiny.complete(engine, PROMPTS[1:2], 8) == [tiny.generate(reference, PROMPTS[1], 8)]
