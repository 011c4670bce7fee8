"""What can be shown of the GPU path without a GPU."""

import gc
import os
import subprocess
import sys
import weakref
from array import array
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from engine_adapter.local.cache.pages import PageTable
from engine_adapter.local.runners.base import Chunk
from engine_adapter.local.runners.paged.graphs import CudaGraphs
from engine_adapter.local.runners.paged.linear import plain_linear
from engine_adapter.local.runners.paged.runner import PagedRunner
from engine_adapter.local.sampler import Sampler, SampleRow
from engine_adapter.local.sequence import SamplingParams, Sequence
from tests.engine_adapter.local import tiny
from tests.outside import ROOT

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

from engine_adapter.local.kernels.backend import TritonBackend  # noqa: E402

SHARED_MEMORY = 99 << 10
"""The least that a block can have on any GPU from sm_80 on."""
# Heads as real checkpoints have them, since they set the kernels' block sizes.
REAL_HEADS = {
    "llama": {"num_attention_heads": 8, "head_dim": 128, "hidden_size": 64},
    "gemma2": {"num_attention_heads": 4, "head_dim": 256, "layer_types": ["sliding_attention"] * 2},
    "gpt_oss": {"num_attention_heads": 16, "head_dim": 64, "layer_types": ["sliding_attention"] * 2},
    "glm4_moe": {"num_attention_heads": 24, "head_dim": 128},
    "glm4_moe_lite": {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256},
    "nemotron_h": {"ssm_state_size": 128, "mamba_head_dim": 64},
}


def test_the_kernels_match_torch_in_tritons_interpreter():
    """They run in a process of their own, because Triton reads TRITON_INTERPRET when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu/test_kernels.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


@pytest.fixture
def launches(monkeypatch, without_capture):
    """Kernel launches are recorded and not run."""
    recorded = []

    def record(kernel, *arguments, grid, warmup, **options):
        assert all(type(size) is int and size > 0 for size in grid)
        recorded.append((kernel, arguments, options))

    monkeypatch.setattr(JITFunction, "run", record)
    return recorded


class NoUploads(TorchFunctionMode):
    """Fails on a tensor that is built on the host for the device. A graph cannot capture that copy."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta:
            moved = function is torch.Tensor.to and args[0].is_cpu
            assert not moved and function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), function
        return result


def replay(forward):
    with NoUploads():
        return forward()


@pytest.fixture
def without_capture(monkeypatch):
    """Everything of `CudaGraphs` but the capture itself: padding, fixed buffers and slicing."""

    def capture(_, forward):
        forward()
        return partial(replay, forward)

    monkeypatch.setattr(CudaGraphs, "_capture", capture)


def with_graphs(engine):
    for runner in (
        engine.runner,
        *(drafter._runner for drafter in engine.speculator.drafters if drafter.name == "mtp"),
    ):
        runner.use_graphs = True
        runner.allocate(engine.pages.count, 64, 128)
    return engine


@torch.inference_mode()
def run_on_meta(kind, **changes):
    """A long and a short prefill, and then a decode step with a draft. Reading a value on the meta device raises."""
    runner = PagedRunner(tiny.model(kind, **changes).bfloat16(), TritonBackend(), plain_linear)
    runner.network.to("meta")
    runner.device, runner.use_graphs = torch.device("meta"), True
    runner.allocate(32, 2)
    long, short = PageTable(pages=array("q", range(20))), PageTable(pages=array("q", [20]), state_slot=1)
    runner.run([Chunk(long, 0, array("q", [5] * 260), 0)])
    runner.run([Chunk(long, 260, array("q", [5] * 40), 0)])
    return runner.run([Chunk(long, 300, array("q", [5, 6]), 2, 1), Chunk(short, 0, array("q", [7]), 1)]).logits


@pytest.mark.parametrize("kind", tiny.PAGED)
def test_a_step_never_reads_from_the_device(kind, launches):
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 1, "logit_bias": {3: 1}}
    settings = [
        SamplingParams(9, temperature=1, top_k=5, top_p=0.9, logprobs=2, **penalties),
        SamplingParams(9),
        SamplingParams(9),
    ]
    rows = [SampleRow(Sequence([5], each), array("q", [6]), 0b110) for each in settings]
    samples = Sampler(torch.device("meta")).sample(run_on_meta(kind), rows)
    assert samples.ids.is_meta and samples.ids.shape == (3, 4)
    assert {"_attend", "_merge"} <= {kernel.__name__ for kernel, _, _ in launches}


def compile_all(launches, architecture):
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    for kernel, arguments, options in launches:
        # Arguments are bound as a real launch binds them, so that the code is specialised in the same way.
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, signature, constants, attributes = kernel._pack_args(backend, options, *bind(*arguments, **options))
        compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target, parsed.__dict__)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY, (kernel, architecture)


@pytest.mark.parametrize("kind", REAL_HEADS)
def test_every_launch_compiles_for_sm_80_and_sm_90(kind, launches):
    run_on_meta(kind, **REAL_HEADS[kind])
    for architecture in (80, 90):
        compile_all(launches, architecture)


@pytest.mark.usefixtures("without_capture")
def test_padding_to_a_graphs_size_changes_nothing(with_mtp):
    padded, plain = with_graphs(tiny.engine(with_mtp)), tiny.engine(with_mtp)
    padded.runner.warm_up()
    prompts = [tiny.prompt(length, length) for length in (1, 17, 33, 100, 60)]
    assert tiny.complete(padded, prompts, 20) == tiny.complete(plain, prompts, 20)
    accepted = [tiny.counted(engine, "accepted_draft_tokens", drafter="mtp") for engine in (padded, plain)]
    assert accepted[0] == accepted[1] > 0


@pytest.mark.usefixtures("without_capture")
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3_text"])
def test_padding_and_late_captures_disturb_no_state_or_window(kind, tmp_path):
    engine, prompts = with_graphs(tiny.engine(tiny.save(kind, tmp_path))), [tiny.prompt(n, n) for n in (1, 17, 100)]
    assert tiny.complete(engine, prompts, 9) == [tiny.generate(tiny.reference(tmp_path), each, 9) for each in prompts]


@pytest.mark.parametrize("warm_up", [True, False], ids=["at start-up", "in a step"])
def test_a_failed_capture_leaves_the_paged_runner_without_graphs(llama, monkeypatch, caplog, warm_up):
    def capture(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    engine, prompt = with_graphs(tiny.engine(llama)), tiny.prompt(17)
    if warm_up:
        engine.runner.warm_up()
    assert tiny.complete(engine, [prompt], 9) == [tiny.generate(tiny.reference(llama), prompt, 9)]
    assert engine.runner.graphs is None and caplog.text.count("could not be captured") == 1


@pytest.mark.usefixtures("without_capture")
def test_graphs_are_freed_with_their_runner_and_not_by_the_collector_during_a_later_capture(llama):
    runner = with_graphs(tiny.engine(llama)).runner
    gc.collect()
    graphs = weakref.ref(runner.graphs)
    del runner
    assert graphs() is None
