"""The engine takes the cores and the memory that are really there for it."""

import pytest
import torch

from engine_adapter import machine
from engine_adapter.local import threads
from engine_adapter.local.loading import cache_size


@pytest.mark.parametrize(("quota", "most"), [("max 100000", 4), ("150000 100000", 2)])
def test_threads_follow_the_cores_that_others_leave(monkeypatch, tmp_path, quota, most):
    clock = {"now": 0.0, "others": 0.0}
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(threads, "CPU_QUOTA_FILE", tmp_path / "cpu.max")
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda: 4)
    monkeypatch.setattr(threads.time, "monotonic", lambda: clock["now"])
    monkeypatch.setattr(threads, "_used_by_others", lambda: clock["others"])
    torch.set_num_threads(4)
    governor = threads.ThreadGovernor()

    def threads_beside(busy_cores, *, idle=False):
        clock["now"] += 1
        clock["others"] += busy_cores
        if idle:
            governor.restart_measurement()
        governor.adjust()
        return torch.get_num_threads()

    assert [threads_beside(busy) for busy in (0.1, 2, 4, 0)] == [most, 2, 1, most]
    assert threads_beside(4, idle=True) == most


@pytest.mark.parametrize("name", ["cache_size.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_bounds_the_cache(monkeypatch, tmp_path, name):
    (tmp_path / "memory").mkdir()
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / name).write_text("max\n")
    assert cache_size.cache_memory(torch.device("cpu")) > 0
    (tmp_path / name).write_text("1000\n")
    assert cache_size.cache_memory(torch.device("cpu")) == 0
