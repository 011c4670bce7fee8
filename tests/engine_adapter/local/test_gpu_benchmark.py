"""The GPU benchmark runs, here on the CPU at toy sizes."""

from tests.bench import gpu
from tests.engine_adapter.local import tiny


def test_every_workload_gives_a_speed_directly_and_through_http(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    workloads = gpu.workloads(streams=3, short=8, long=100, new=4)
    runner, lines = gpu.compare(tiny.model("qwen3_moe").config, "cpu", workloads, gpu.bandwidth("cpu", 1 << 16))
    assert (runner, [line[0] for line in lines]) == ("paged", list(workloads))
    assert all(direct > 0 and served > 0 for _, direct, served, *_ in lines)
    assert [bool(theirs) for _, _, _, theirs, *_ in lines] == [True] * 2 + [False] * 4
