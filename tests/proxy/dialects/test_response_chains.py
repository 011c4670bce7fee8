"""Responses that continue one another, on every kind of store."""

import random
import re
from contextlib import ExitStack, contextmanager

import pytest
import redis

from proxy.dialects.responses.stored_responses import StoredHistory
from proxy.errors import ApiError
from proxy.settings import Settings
from proxy.store import MemoryStore, open_store
from proxy.store.redis import RedisStore
from tests.proxy.dialects.reading import stored_responses
from tests.proxy.dialects.test_stored_responses import ANSWER, BEARER, QUESTION, VERSION_1
from tests.valkey import valkey, valkey_cluster

_OWNER = next(iter(VERSION_1)).rsplit(":", 2)[0]
VERSION_2 = {
    f"{_OWNER}:input:resp_2": b'{"version":2,"data":{"conversation":"c0","node":"n2"}}',
    f"{_OWNER}:response:resp_2": b'{"version":1,"data":{"id":"resp_2","output":[]}}',
}
VERSION_2_TREE = {
    "value:n1": ',{"a":1},{"b":2}\n',
    "parent:n1": "",
    "references:n1": 1,
    "value:n2": ',{"c":18446744073709551617}\t\n',
    "parent:n2": "n1",
    "references:n2": 1,
    "expiry:n2": 2**40,
    "queue:2": "n2",
    "enqueued": 2,
    "dequeued": 1,
    "newest": "n2",
}
"""Stores hold these across upgrades. Add a version; never change this one."""

on_valkey = pytest.mark.parametrize("address", ["valkey", "cluster"], indirect=True)


@pytest.fixture(scope="module")
def addresses():
    with valkey() as alone, valkey_cluster(3) as cluster:
        yield {"valkey": [alone], "cluster": cluster}


@pytest.fixture(params=["memory", "valkey", "cluster"])
def address(request):
    """The URL of each server. The memory store has none."""
    return [] if request.param == "memory" else request.getfixturevalue("addresses")[request.param]


@pytest.fixture
def servers(address):
    with ExitStack() as stack:
        servers = [stack.enter_context(redis.from_url(url)) for url in address]
        for server in servers:
            server.flushall()
        yield servers


@pytest.fixture
async def store(address, servers):
    store = open_store(Settings(store=address[0] if address else "memory", store_ttl=1000))
    yield store
    await store.close()


def contents(store, servers=()):
    """Every value that the store holds, whether or not a key leads to it."""
    if isinstance(store, MemoryStore):
        entries = set()
        for entry in store._entries.values():
            while entry and entry not in entries:
                entries.add(entry)
                entry = entry.parent
        assert store._size == sum(entry.size for entry in entries)
        return b"".join(entry.value for entry in entries)
    return b"".join(
        b"".join(server.hvals(key)) if server.type(key) == b"hash" else server.get(key)
        for server in servers
        for key in server.keys("*")
    )


def texts(data):
    return set(re.findall(r"<[\w ]+>", str(data)))


def question(name, size=0):
    return {"role": "user", "content": f"<question {name}>" + "x" * size}


def answer(name):
    return {"id": f"msg_{name}", "type": "message", "role": "assistant", "content": f"<answer {name}>"}


def exchanges(*names, size=0):
    return [item for name in names for item in (question(name, size), answer(name))]


async def history(store, name):
    return (await stored_responses(store, BEARER, 2**25).history(name)).items


async def begin(store, name, previous=None, size=0):
    """Reads the history now, as a request does. The result stores the response."""
    stored = stored_responses(store, BEARER, 2**25)
    pending = (await stored.history(previous) if previous else StoredHistory([])).followed_by([question(name, size)])
    return lambda response_id=name: stored.save({"id": response_id, "output": [answer(name)]}, pending)


async def turn(store, name, previous=None, size=0):
    assert await (await begin(store, name, previous, size))()


async def chain(store, names, size=0):
    for previous, name in zip([None, *names], names, strict=False):
        await turn(store, name, previous, size)


@contextmanager
def not_found():
    with pytest.raises(ApiError, match="was not found"):
        yield


@pytest.mark.parametrize("seed", range(3))
async def test_the_store_agrees_with_a_dict_of_whole_histories(store, servers, seed):
    rng, stored = random.Random(seed), stored_responses(store, BEARER, 2**40)
    await store.put(VERSION_1)
    model, running, gone = {"resp_1": [QUESTION, ANSWER]}, [], []
    for step in range(200):
        known = rng.choice(list(model)[-rng.choice([1, 3, 100]) :]) if model else None
        action = rng.choices(["begin", "end", "delete"], [4, 4, 2])[0]
        if action == "begin":
            previous = known if rng.random() < 0.9 else None
            running.append((f"r{step}", model.get(previous, []), await begin(store, f"r{step}", previous)))
        elif action == "end" and running:
            name, earlier, end = running.pop(rng.randrange(len(running)))
            assert await end()
            model[name] = [*earlier, *exchanges(name)]
        elif action == "delete" and known:
            await stored.delete(known)
            gone.append((known, model.pop(known)[-1]["id"]))
            assert texts(contents(store, servers)) == texts(model)
        for name in rng.sample(list(model), min(2, len(model))):
            assert await history(store, name) == model[name]
            assert await stored.input(name) == model[name][:-1]
            assert await stored.items({0: model[name][-1]["id"]}) == {0: model[name][-1]}
    assert len(model) > 10 and len(gone) > 10
    for name, item_id in gone:
        for attempt in (stored.history(name), stored.input(name), stored.items({0: item_id})):
            with not_found():
                await attempt
    for name in rng.sample(list(model), len(model)):
        assert await history(store, name) == model[name]
        await stored.delete(name)
    assert contents(store, servers) == b""


@pytest.mark.parametrize("seed", range(3))
async def test_a_small_memory_store_gives_a_whole_history_or_an_error(monkeypatch, seed):
    rng, store, model, now = random.Random(seed), MemoryStore(60_000, 60), {}, 0
    monkeypatch.setattr("proxy.store.memory.monotonic", lambda: now)
    lost = 0
    for step in range(500):
        now += rng.choice([0, 0, 1, 10])
        name, previous, size = f"r{step}", rng.choice([None, *list(model)[-30:]]), rng.randrange(3000)
        try:
            end = await begin(store, name, previous, size)
        except ApiError as error:
            assert error.code == "previous_response_not_found"
            lost += 1
            continue
        now += rng.choice([0] * 30 + [60])
        assert await end()
        model[name] = [*model.get(previous, []), *exchanges(name, size=size)]
        assert await history(store, name) == model[name] and len(contents(store)) <= 60_000
    assert 50 < lost < 450
    now += 60
    assert await store.get(["any"]) == [None] and contents(store) == b""


@pytest.mark.parametrize("retries", [0, 1], ids=["straight", "with a retry at each turn"])
async def test_a_chain_grows_linearly(store, servers, retries):
    sizes, previous = [], None
    for step in range(100, 200):
        for attempt in range(retries + 1):
            await turn(store, f"r{step}_{attempt}", previous, size=2000)
        previous = f"r{step}_0"
        if step in (149, 199):
            sizes.append(len(contents(store, servers)))
    assert sizes[1] < 2.05 * sizes[0] and sizes[1] < 100 * 2600 * (2 + retries)
    assert await history(store, previous) == exchanges(*(f"r{step}_0" for step in range(100, 200)), size=2000)


async def test_the_whole_chain_counts_as_read(store):
    await chain(store, "abc", size=1000)
    stored = stored_responses(store, BEARER)
    await stored.history("c")
    assert 3000 < stored.bytes_read < 4000
    with pytest.raises(ApiError, match="--max-body-bytes"):
        await stored_responses(store, BEARER, max_bytes=3000).history("c")


async def test_a_reused_id_changes_no_history_that_began_under_it(store):
    await chain(store, "ab")
    end = await begin(store, "c", "a")
    assert await (await begin(store, "d", "b"))("a") and await end()
    assert [await history(store, name) for name in "abc"] == [exchanges(*names) for names in ("abd", "ab", "ac")]


async def test_a_chain_from_version_1_outlives_it(store):
    await store.put(VERSION_1)
    await turn(store, "a", "resp_1")
    await stored_responses(store, BEARER).delete("resp_1")
    await turn(store, "b", "a")
    assert await history(store, "b") == [QUESTION, ANSWER, *exchanges(*"ab")]


@pytest.mark.parametrize("address", ["valkey"], indirect=True)
async def test_version_2_stays_readable(store, servers):
    await store.put(VERSION_2)
    servers[0].hset(f"{_OWNER}:conversation:{{c0}}", mapping=VERSION_2_TREE)
    await turn(store, "a", "resp_2")
    assert await history(store, "a") == [{"a": 1}, {"b": 2}, {"c": 2**64 + 1}, *exchanges("a")]
    for name in ("resp_2", "a"):
        await stored_responses(store, BEARER).delete(name)
    assert servers[0].keys() == []


async def test_in_memory_each_response_lasts_its_own_time(monkeypatch):
    store, now = MemoryStore(2**20, 60), 0
    monkeypatch.setattr("proxy.store.memory.monotonic", lambda: now)
    for name, previous, now in [("a", None, 0), ("retried", "a", 1), ("b", "a", 59), ("c", "b", 118)]:  # noqa: B007
        await turn(store, name, previous)
    now = 177
    assert await history(store, "c") == exchanges(*"abc")
    assert texts(contents(store)) == texts(exchanges(*"abc"))
    with not_found():
        await history(store, "b")


async def test_a_full_memory_store_drops_early_responses_and_keeps_the_chain():
    store, names = MemoryStore(150_000, 60), [f"r{step}" for step in range(50)]
    await chain(store, names, size=2000)
    assert await history(store, names[-1]) == exchanges(*names, size=2000)
    with not_found():
        await history(store, names[0])


def tree_keys(servers):
    """The server that has the only tree, its hash, and its cache."""
    [found] = [(server, *sorted(keys)) for server in servers if (keys := server.keys("*:conversation:*"))]
    return found


@on_valkey
async def test_in_valkey_each_response_lasts_its_own_time(store, servers):
    for name, previous in [("a", None), ("retried", "a"), ("b", "a")]:
        await turn(store, name, previous)
    server, tree, cache = tree_keys(servers)
    # As if the time of the first two were up, and that of the third nearly.
    for place in (1, 2):
        server.hset(tree, b"expiry:" + server.hget(tree, f"queue:{place}"), 0)
    for key in (tree, cache):
        server.expire(key, 100)
    await turn(store, "c", "b")
    assert server.ttl(tree) > 900 and server.ttl(cache) > 900
    assert texts(server.hvals(tree)) == texts(exchanges(*"abc")[:-1])
    assert [await history(store, name) for name in "bc"] == [exchanges(*"ab"), exchanges(*"abc")]


@on_valkey
async def test_a_replica_with_a_shorter_ttl_does_not_cut_the_others_short(store, servers, address):
    await turn(store, "a")
    brief = open_store(Settings(store=address[0], store_ttl=100))
    await turn(brief, "b", "a")
    await brief.close()
    server, tree, _ = tree_keys(servers)
    assert server.ttl(tree) > 900


@on_valkey
async def test_an_evicted_cache_loses_nothing_and_an_evicted_tree_is_an_error(store, servers):
    await chain(store, "ab")
    server, tree, cache = tree_keys(servers)
    server.delete(cache)
    await turn(store, "c", "b")
    end = await begin(store, "d", "c")
    server.delete(tree)
    with not_found():
        await history(store, "c")
    assert await end() and await history(store, "d") == exchanges(*"abcd")


@on_valkey
async def test_round_trips_do_not_grow_with_the_chain(store, monkeypatch):
    await chain(store, [f"r{step}" for step in range(100)])
    sent, run = [], RedisStore._run
    monkeypatch.setattr(RedisStore, "_run", lambda self, commands: sent.append(commands) or run(self, commands))
    for name, round_trips, commands in [("next", 4, 8), ("branch", 5, 9)]:
        sent.clear()
        await turn(store, name, "r99")
        assert (len(sent), sum(map(len, sent))) == (round_trips, commands)
