"""The cache takes the memory that is really there, and divides it between pages and streams."""

import pytest
import torch

from engine_adapter import machine
from engine_adapter.local.loading import cache_size


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_bounds_the_cache(monkeypatch, tmp_path, name):
    (tmp_path / "memory").mkdir()
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / name).write_text("max\n")
    assert cache_size.cache_memory(torch.device("cpu")) > 0
    (tmp_path / name).write_text("1000\n")
    assert cache_size.cache_memory(torch.device("cpu")) == 0


@pytest.mark.parametrize(
    ("size", "divided"),
    [
        (lambda pages, streams: pages, (100, 8)),
        (lambda pages, streams: pages + 20 * streams, (60, 2)),
        (lambda pages, streams: pages + 70 * streams, (30, 1)),
        (lambda pages, streams: min(pages, 20 * streams), (500, 5)),
        (lambda pages, streams: min(pages, 300 * streams), (100, 8)),
    ],
    ids=["only pages", "states", "large states", "only windows", "a window that does not fit"],
)
def test_memory_is_divided_between_pages_and_streams(size, divided):
    assert cache_size.divide_budget(100, size, 500, 8) == divided
