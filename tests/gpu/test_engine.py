"""The whole engine on a GPU, with CUDA graphs."""

from array import array

import pytest
import torch

from engine_adapter.local.cache.pages import PageTable
from engine_adapter.local.runners.base import Chunk
from engine_adapter.local.sampler import SampleRow
from engine_adapter.local.sequence import SamplingParams, Sequence
from tests.engine_adapter.local import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

PROMPTS = [tiny.prompt(length, seed=length) for length in (1, 17, 33, 300)]


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3", "gemma2", "gpt_oss", "glm4_moe", "glm4_moe_lite", "jamba", *tiny.HYBRID]
)
def test_greedy_output_in_float32_equals_generate(kind, tmp_path):
    engine = tiny.engine(tiny.save(kind, tmp_path), device="cuda")
    assert engine.runner.paged == (kind in tiny.PAGED)
    assert not engine.runner.paged or engine.runner.graphs
    reference = tiny.reference(tmp_path)
    assert tiny.complete(engine, PROMPTS, 12) == [tiny.generate(reference, prompt, 12) for prompt in PROMPTS]


def test_bfloat16_is_the_default_and_passes_the_self_test(llama):
    runner = tiny.engine(llama, device="cuda", dtype="auto").runner
    assert runner.paged and runner.graphs and runner.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["qwen3_next", "nemotron_h", "glm4_moe_lite"])
def test_states_and_latents_pass_the_self_test_in_bfloat16(kind, tmp_path):
    runner = tiny.engine(tiny.save(kind, tmp_path), device="cuda", dtype="auto").runner
    assert runner.paged and runner.graphs


def test_a_step_that_waits_for_the_device_runs_without_graphs(llama, monkeypatch):
    from engine_adapter.local.kernels.backend import TritonBackend

    attend = TritonBackend.attend
    monkeypatch.setattr(TritonBackend, "attend", lambda *arguments: attend(*arguments).cpu().cuda())
    engine = tiny.engine(llama, device="cuda")
    assert engine.runner.paged and not engine.runner.graphs
    assert tiny.complete(engine, PROMPTS, 12) == [tiny.generate(tiny.reference(llama), each, 12) for each in PROMPTS]


def test_mtp_drafts_and_sampling_match_the_cpu(tmp_path):
    tiny.save_with_mtp(tmp_path, faithful=True)
    engine, settings = tiny.engine(tmp_path, device="cuda"), {"temperature": 0.3, "top_p": 0.9, "seed": 1}
    assert tiny.complete(engine, PROMPTS, 20, **settings) == tiny.complete(
        tiny.engine(tmp_path), PROMPTS, 20, **settings
    )
    assert tiny.counted(engine, "accepted_draft_tokens", drafter="mtp") > 0


@torch.inference_mode()
def test_a_step_waits_for_the_device_only_to_read_its_tokens(llama):
    engine = tiny.engine(llama, device="cuda", dtype="auto")
    row = SampleRow(
        Sequence([5], SamplingParams(1, temperature=1, top_p=0.9, repetition_penalty=1.1)), array("q"), 0b110
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = engine.runner.run([Chunk(PageTable(pages=array("q", [0])), 0, array("q", [5]), 1)]).logits
        samples = engine.sampler.sample(logits, [row])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert samples.read()[0].token in (1, 2)


@pytest.fixture
def llama(tmp_path):
    return tiny.save("llama", tmp_path)
