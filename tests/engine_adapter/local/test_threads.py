"""The engine takes the cores that other processes leave, within its container's quota."""

import pytest
import torch

from engine_adapter.local import threads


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
