"""Stored responses: the form of their records, who may read them, and their limits."""

import json

import pytest

from proxy.dialects.responses.stored_responses import StoredHistory, decode_items, encode_items
from proxy.errors import ApiError
from proxy.request import Message
from proxy.store import MemoryStore
from tests.proxy.dialects.reading import stored_responses, translate
from tests.replies import RESPONSES

QUESTION = {"role": "user", "content": "Hi"}
ANSWER = {"id": "msg_1", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hej"}]}
RESPONSE = {"id": "resp_1", "output": [ANSWER]}
BEARER = {"Authorization": "Bearer sk-alice"}

_OWNER = "tokensieve:099295a3784e1bd368dc348843a7398c1931b6b8ec2504c73e91ed2040bdc46c"
_ITEM = b'{"id":"msg_1","type":"message","role":"assistant","content":[{"type":"output_text","text":"Hej"}]}'
VERSION_1 = {
    f"{_OWNER}:input:resp_1": b'{"version":1,"data":[{"role":"user","content":"Hi"}]}',
    f"{_OWNER}:item:msg_1": b'{"version":1,"data":%b}' % _ITEM,
    f"{_OWNER}:response:resp_1": b'{"version":1,"data":{"id":"resp_1","output":[%b]}}' % _ITEM,
}
"""Stores hold these across upgrades. Add a version; never change this one."""


@pytest.fixture
async def store():
    store = MemoryStore(2**20, 60)
    await store.put(VERSION_1)
    return store


async def refusal(work):
    with pytest.raises(ApiError) as raised:
        await work
    return raised.value


@pytest.mark.parametrize(
    "body",
    [
        {"previous_response_id": "resp_1"},
        {"input": [QUESTION, {"type": "item_reference", "id": "msg_1"}]},
        {"input": [QUESTION, {"id": "msg_1"}]},
    ],
)
async def test_version_1_stays_readable(store, body):
    request, _ = await translate(RESPONSES, body, stored_responses(store, BEARER))
    assert request.messages == [Message("user", "Hi"), Message("assistant", "Hej", calls=[])]


async def test_an_earlier_release_can_read_all_that_we_write_but_the_input_and_knows_it():
    store = MemoryStore(2**20, 60)
    assert await stored_responses(store, BEARER).save(RESPONSE, StoredHistory([]).followed_by([QUESTION]))
    record, *rest = await store.get(list(VERSION_1))
    assert json.loads(record)["version"] == 2 and rest == list(VERSION_1.values())[1:]


async def test_version_1_is_deleted_even_if_it_is_too_large_to_continue(store):
    await store.put({f"{_OWNER}:input:resp_1": b'{"version":1,"data":[{"content":"%b"}]}' % (b"x" * 2000)})
    await stored_responses(store, BEARER, max_bytes=1000).delete("resp_1")
    assert await store.get(list(VERSION_1)) == [None] * 3


async def test_a_later_version_is_not_misread(store):
    await store.put({f"{_OWNER}:response:resp_2": b'{"version":3,"data":"?"}'})
    assert "later release" in (await refusal(stored_responses(store, BEARER).response("resp_2"))).message


@pytest.mark.parametrize("headers", [{"x-api-key": "sk-alice"}, {"Authorization": "bearer  sk-alice"}])
async def test_a_key_is_the_same_in_either_header(store, headers):
    assert await stored_responses(store, headers).response("resp_1") == RESPONSE


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer sk-bob"}, BEARER | {"x-api-key": "sk-bob"}])
async def test_another_credential_finds_nothing(store, headers):
    stored = stored_responses(store, headers)
    attempts = [stored.response("resp_1"), stored.delete("resp_1"), stored.items({0: "msg_1"})]
    assert [(await refusal(attempt)).status for attempt in attempts] == [404] * 3
    assert (await refusal(stored.history("resp_1"))).code == "previous_response_not_found"


async def test_deleting_leaves_nothing(store):
    await stored_responses(store, BEARER).delete("resp_1")
    assert await store.get(list(VERSION_1)) == [None] * 3


@pytest.mark.parametrize("kind", ["input", "response"])
async def test_a_half_evicted_response_is_an_error_and_not_a_shorter_history(store, kind):
    await store.delete([f"{_OWNER}:{kind}:resp_1"])
    assert (await refusal(stored_responses(store, BEARER).history("resp_1"))).param == "previous_response_id"


async def test_references_cannot_build_a_body_past_the_limit(store):
    assert (await refusal(stored_responses(store, BEARER, max_bytes=100).history("resp_1"))).status == 413
    assert (await refusal(stored_responses(store, BEARER).items({0: "msg_1", 1: "msg_1"}))).status == 400


async def test_long_integers_survive():
    stored, items = stored_responses(), [{"type": "additional_tools", "tools": [{"maximum": 2**70 + 1}]}]
    await stored.save(RESPONSE, StoredHistory([]).followed_by(items))
    assert (await stored.history("resp_1")).items == [*items, ANSWER]


@pytest.mark.parametrize(
    "value", [2**70 + 1, -(2**63) - 1, 2**64 - 1, 0.1, "\ud83d", "a\tb\nc", "x" * 300_000], ids=type
)
@pytest.mark.parametrize("at", [0, 31, 32, 100])
def test_joined_lines_give_back_every_value(value, at):
    lists = [[{"text": str(turn) * (1000 // len(str(turn)))}] * (turn % 3) for turn in range(100)]
    lists.insert(at, [{"value": value}, {}])
    assert decode_items(b"".join(map(encode_items, lists))) == [item for items in lists for item in items]
