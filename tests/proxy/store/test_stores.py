"""The memory and Redis stores: what both must do, how memory is shared out, and how a Redis may fail."""

import asyncio
import random
from contextlib import ExitStack

import pytest
import redis

from proxy.errors import ApiError
from proxy.settings import Settings
from proxy.store import MemoryStore, TreeNode, open_store
from tests.serving import free_port
from tests.valkey import valkey, valkey_cluster


@pytest.fixture(scope="module", params=["memory", "valkey", 1, 3], ids=["memory", "valkey", "1 node", "3 nodes"])
def address(request):
    with ExitStack() as stack:
        if isinstance(request.param, int):
            yield stack.enter_context(valkey_cluster(request.param))[0]
        else:
            yield stack.enter_context(valkey()) if request.param == "valkey" else "memory"


@pytest.fixture
async def store(address):
    store = open_store(Settings(store=address))
    yield store
    await store.close()


async def test_entries_are_kept_until_deleted(store):
    assert await store.put({"a": b"\xff1", "b": b"2"})
    assert await store.get(["b", "other", "a"]) == [b"2", None, b"\xff1"]
    await store.delete(["a", "other"])
    assert await store.get(["a", "b"]) == [None, b"2"]


async def test_a_key_that_is_written_again_has_the_later_value(store):
    assert await store.put({"again": b"1"}) and await store.put({"again": b"2"})
    assert await store.get(["again"]) == [b"2"]


async def test_a_path_outlives_the_nodes_that_it_runs_through(store):
    for name, parent in [("a", ""), ("b", "a"), ("c", "b"), ("d", "a")]:
        assert await store.put({}, node=TreeNode("tree", name, parent, name.encode()))
    await store.delete_node("tree", "a")
    await store.delete_node("tree", "a")
    assert [await store.get_path("tree", name) for name in "abcde"] == [None, b"ab", b"abc", b"ad", None]


async def test_nothing_is_kept_with_a_node_whose_parent_is_gone(store):
    assert not await store.put({"orphan": b"x"}, node=TreeNode("no tree", "b", "a", b"x"))
    assert await store.get(["orphan"]) == [None] and await store.get_path("no tree", "b") is None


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


async def test_a_growing_chain_evicts_only_its_own_owner():
    store = MemoryStore(max_bytes=100_000, ttl=60)
    await store.put({"alice": bytes(10_000)}, "alice")
    kept = [await store.put({f"bob{turn}": bytes(2000 * turn)}, "bob") for turn in range(1, 60)]
    assert kept == [True] * 44 + [False] * 15
    assert [value is not None for value in await store.get(["alice", "bob1", "bob44"])] == [True, False, True]


async def test_a_newcomer_gets_room_from_the_owner_who_holds_the_most():
    store = MemoryStore(max_bytes=100_000, ttl=60)
    await store.put({"alice": bytes(10_000)}, "alice")
    for turn in range(4):
        await store.put({f"bob{turn}": bytes(20_000)}, "bob")
    assert await store.put({"carol": bytes(25_000)}, "carol")
    assert [value is not None for value in await store.get(["alice", "bob0", "bob1"])] == [True, False, True]


async def test_any_mix_of_owners_stays_within_the_limit_and_spares_a_small_one():
    store, rng, keys = MemoryStore(max_bytes=200_000, ttl=60), random.Random(1), []
    await store.put({"small": b"x"}, "small")
    for _ in range(3000):
        owner = f"owner{rng.randrange(20)}"
        keys.append(f"{owner}:{rng.randrange(30)}")
        assert await store.put({keys[-1]: bytes(rng.randrange(100, 30_000))}, owner)
        await store.delete(rng.choices(keys, k=rng.randrange(2)))
    assert 100_000 < sum(len(value or b"") for value in await store.get(list(set(keys)))) <= 200_000
    assert await store.get(["small"]) == [b"x"]


@pytest.mark.parametrize("seed", range(5))
async def test_an_api_key_within_its_equal_share_loses_nothing_to_the_others(seed):
    rng, owners = random.Random(seed), ["quiet", "a", "b", "c"]
    store, paths = MemoryStore(max_bytes=200_000, ttl=60, api_keys=owners), {}
    assert await store.put({"quiet": bytes(49_000)}, "quiet")
    for turn in range(500):
        owner, name, value = rng.choice(owners[1:]), str(turn), rng.randbytes(rng.choice([100, 5000, 60_000, 99_000]))
        parent = rng.choice(["", *[name for tree, name in paths if tree == owner][-3:]])
        if await store.put({}, owner, TreeNode(owner, name, parent, value)):
            paths[owner, name] = paths.get((owner, parent), b"") + value
            assert await store.get_path(owner, name) == paths[owner, name]
        else:
            assert parent or len(value) > 50_000
    assert await store.get(["quiet"]) == [bytes(49_000)]
    assert all([await store.get_path(*node) in (None, path) for node, path in paths.items()])


async def test_one_large_write_cannot_cut_api_keys_below_their_equal_shares():
    store = MemoryStore(max_bytes=100_000, ttl=60, api_keys="abcd")
    for owner in "abc":
        await store.put({owner: bytes(24_000)}, owner)
    assert [await store.put({"d": bytes(size)}, "d") for size in (45_000, 24_000)] == [False, True]
    assert None not in await store.get("abcd")


async def test_a_full_valkey_declines_a_node_whole_and_still_deletes_one():
    with valkey() as url, redis.from_url(url) as observer:
        store = open_store(Settings(store=url))
        for name, parent in [("a", ""), ("b", "a")]:
            await store.put({}, node=TreeNode("tree", name, parent, name.encode()))
        observer.config_set("maxmemory", 1)
        with pytest.raises(ApiError, match="store failed"):
            await store.put({}, node=TreeNode("tree", "c", "b", b"c"))
        assert [await store.get_path("tree", name) for name in "abc"] == [b"a", b"ab", None]
        for name in "ab":
            await store.delete_node("tree", name)
        await store.close()
        assert observer.keys() == []


async def test_a_node_that_reaches_valkey_twice_is_added_once():
    with valkey() as url, redis.from_url(url) as observer:
        store = open_store(Settings(store=url))
        for name, parent in [("a", ""), ("b", "a"), ("b", "a")]:
            assert await store.put({}, node=TreeNode("tree", name, parent, name.encode()))
        assert await store.get_path("tree", "b") == b"ab"
        for name in "ab":
            await store.delete_node("tree", name)
        await store.close()
        assert observer.keys() == []


async def test_memory_forgets_by_age(monkeypatch):
    store = MemoryStore(max_bytes=25_000, ttl=60)
    for now, key in [(0, "old"), (30, "new")]:
        monkeypatch.setattr("proxy.store.memory.monotonic", lambda now=now: now)
        await store.put({key: b"x"})
    monkeypatch.setattr("proxy.store.memory.monotonic", lambda: 61)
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


async def test_a_cluster_holds_entries_on_every_node_and_its_loss_is_a_503():
    entries = {f"key{number}": b"x" for number in range(30)}
    with valkey_cluster(3) as urls:
        writer, reader = (open_store(Settings(store=url, store_ttl=100)) for url in urls[:2])
        assert await writer.put(entries)
        assert await reader.get(list(entries)) == list(entries.values())
        for url in urls:
            with redis.from_url(url) as node:
                assert 90 < node.ttl(node.randomkey()) <= 100
    with pytest.raises(ApiError) as failure:
        await reader.get(list(entries))
    assert failure.value.code == "store_unavailable"
    await asyncio.gather(writer.close(), reader.close())
