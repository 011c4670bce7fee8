"""The budget's own arithmetic. tests/proxy/server/test_memory.py tries it with real requests."""

import pytest

from engine_adapter import machine
from proxy.budget import Budget
from proxy.errors import ApiError
from proxy.settings import MIB, Settings


def test_another_worker_never_sees_bytes_that_are_refused(monkeypatch):
    budget, seen = Budget(Settings(max_memory=MIB)), []
    lease, change = budget.open(), budget.change
    monkeypatch.setattr(budget, "change", lambda **counts: (change(**counts), seen.append(budget.leased)))
    lease.resize(MIB)
    with pytest.raises(ApiError):
        lease.resize(100 * MIB)
    assert max(seen) == MIB


def test_a_later_discovery_does_not_count_the_caches_twice(monkeypatch):
    monkeypatch.setattr("proxy.budget.resident_memory", lambda: 100 * MIB)
    budget = Budget(Settings(max_memory=1024 * MIB))
    before, lease = budget.capacity, budget.open()
    lease.resize(300 * MIB)
    lease.release()
    monkeypatch.setattr("proxy.budget.resident_memory", lambda: 300 * MIB)
    budget.measure_baseline()
    assert budget.capacity == before


@pytest.mark.parametrize(
    ("limit", "settings", "most"),
    [("1073741824", {"upstream": "http://a"}, 1024), ("4294967296", {}, 1024), ("max", {"upstream": "http://a"}, 2048)],
    ids=["a container", "one shared with the engine", "no limit"],
)
def test_the_default_follows_the_container(monkeypatch, tmp_path, limit, settings, most):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    for module in ("proxy.budget", "engine_adapter.machine"):
        monkeypatch.setattr(f"{module}.physical_memory", lambda: 8192 * MIB)
    monkeypatch.setattr("proxy.budget.resident_memory", lambda: 100 * MIB)
    budget = Budget(Settings(**settings, store="off"))
    assert (most - 250) * MIB < budget.capacity < (most - 100) * MIB
    with pytest.raises(ApiError):
        budget.open().resize(most * MIB)
    assert budget.leased == 0
