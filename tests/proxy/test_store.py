import asyncio
from contextlib import ExitStack

import pytest
import redis

from proxy.errors import ApiError
from proxy.settings import Settings
from proxy.store import MemoryStore, open_store
from tests.serving import free_port
from tests.valkey import valkey


@pytest.fixture(params=["memory", "valkey"])
async def store(request):
    with ExitStack() as stack:
        store = open_store(Settings(store=stack.enter_context(valkey()) if request.param == "valkey" else "memory"))
        yield store
        await store.close()


async def test_entries_are_kept_until_deleted(store):
    assert await store.put({"a": b"\xff1", "b": b"2"})
    assert await store.get(["b", "other", "a"]) == [b"2", None, b"\xff1"]
    await store.delete(["a", "other"])
    assert await store.get(["a", "b"]) == [None, b"2"]


async def test_a_burst_of_callers_is_served(store):
    assert all(await asyncio.gather(*(store.put({str(key): b"x"}) for key in range(500))))
    assert await store.get([str(key) for key in range(500)]) == [b"x"] * 500


async def test_memory_makes_room_by_dropping_the_oldest():
    store = MemoryStore(max_bytes=25_000, ttl=60)
    for key in "abc":
        assert await store.put({key: bytes(10_000)})
    assert [value is not None for value in await store.get("abc")] == [False, True, True]


async def test_what_cannot_fit_is_declined_and_evicts_nothing():
    store = MemoryStore(max_bytes=25_000, ttl=60)
    await store.put({"small": b"x"})
    assert not await store.put({"a": bytes(20_000), "b": bytes(20_000)})
    assert await store.get(["small", "a", "b"]) == [b"x", None, None]


async def test_memory_forgets_by_age(monkeypatch):
    store = MemoryStore(max_bytes=25_000, ttl=60)
    for now, key in [(0, "old"), (30, "new")]:
        monkeypatch.setattr("proxy.store.monotonic", lambda now=now: now)
        await store.put({key: b"x"})
    monkeypatch.setattr("proxy.store.monotonic", lambda: 61)
    assert await store.get(["old", "new"]) == [None, b"x"]


async def test_off_keeps_nothing():
    store = open_store(Settings(store="off"))
    assert not store.enabled and not await store.put({"a": b"x"})


async def test_valkey_is_told_the_age_limit():
    with valkey() as url, redis.from_url(url) as observer:
        store = open_store(Settings(store=url, store_ttl=100))
        await store.put({"a": b"x"})
        await store.close()
        assert 90 < observer.ttl("a") <= 100


async def test_a_valkey_that_restarts_costs_no_request():
    port = free_port()
    store = open_store(Settings(store=f"redis://127.0.0.1:{port}"))
    for key in "ab":
        with valkey(port):
            assert await store.put({key: b"x"})
    await store.close()


async def test_a_valkey_that_is_down_is_a_503_that_hides_the_password():
    store = open_store(Settings(store=f"redis://:hunter2@127.0.0.1:{free_port()}"))
    with pytest.raises(ApiError, match="--store") as failure:
        await store.get(["a"])
    assert failure.value.status == 503 and "hunter2" not in failure.value.message
    await store.close()
