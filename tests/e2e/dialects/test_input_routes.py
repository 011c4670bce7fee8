"""Counting a Responses request's input, and listing a stored response's."""

import json
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
import pytest_asyncio
import redis
from openai.types.responses import ResponseItemList

from tests.bodies import WEATHER, request_body
from tests.e2e.dialects.sdks import openai_client
from tests.replies import RESPONSES, read_body
from tests.scripted import scripted
from tests.valkey import valkey, valkey_cluster

COUNT = f"{RESPONSES}/input_tokens"
ALICE, BOB = ({"Authorization": f"Bearer sk-{name}"} for name in ("alice", "bob"))
VERSION_1 = json.loads(Path(__file__).with_name("stored-v1.json").read_text())
"""What release 0.1.0 stored for the second turn of a tool loop. Never change it."""


@pytest_asyncio.fixture(loop_scope="module")
async def client(proxy):
    async with openai_client(proxy.url, "sk-alice") as client:
        yield client.responses


async def test_the_count_is_what_a_response_would_use(proxy, client):
    first = await client.create(model="fake-model", input="Hi")
    fields = {"input": "More.", "instructions": "Be brief.", "tools": [{"type": "function", **WEATHER}]}
    fields |= {"model": "fake-model", "previous_response_id": first.id}
    count = await client.input_tokens.count(**fields)
    assert count.object == "response.input_tokens" and len(proxy.engine.generations) == 1
    assert count.input_tokens == (await client.create(**fields)).usage.input_tokens


@pytest.mark.parametrize("order", ["asc", "desc", openai.omit])
async def test_the_sdk_pages_through_the_input(client, order):
    """Some ids are absent, and some are the same."""
    items = [{"role": "user", "content": str(at), "id": [None, "same", f"msg_{at}"][at % 3]} for at in range(45)]
    response = await client.create(model="fake-model", input=items)
    first_page = await client.input_items.list(response.id, order=order)
    assert (len(first_page.data), first_page.has_more) == (20, True)
    listed = [item async for item in client.input_items.list(response.id, order=order, limit=9)]
    assert [int(item.content[0].text) for item in listed] == sorted(range(45), reverse=order != "asc")
    assert len({item.id for item in listed}) == 45 and listed[:20] == first_page.data


async def test_items_are_listed_in_full_and_can_be_sent_again(proxy):
    items = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": None},
        {"type": "reasoning", "content": [{"text": "Hm."}]},
        {"role": "assistant", "content": "Looking."},
        {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": {"city": "Oslo"}},
        {"type": "custom_tool_call", "call_id": "b", "name": "sql"},
        {"type": "function_call_output", "call_id": "a", "output": [{"text": "Sun."}]},
        {"type": "custom_tool_call_output", "call_id": "b"},
    ]
    response, prompt = (await proxy.ask(RESPONSES, input=items)).wire, proxy.prompt
    listing = (await proxy.http.get(f"{RESPONSES}/{response['id']}/input_items?order=asc")).json()
    ResponseItemList.model_validate(listing)
    assert (listing["first_id"], listing["last_id"]) == (listing["data"][0]["id"], listing["data"][7]["id"])
    assert (await proxy.ask(RESPONSES, input=listing["data"])).ending == "stop" and proxy.prompt == prompt


@pytest.mark.parametrize("query", ["limit=0", "limit=101", "limit=many", "order=up", "after=msg_unknown"])
async def test_a_bad_query_names_its_field(proxy, query):
    response = (await proxy.ask(RESPONSES)).wire
    refusal = await proxy.http.get(f"{RESPONSES}/{response['id']}/input_items?{query}")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, query.partition("=")[0])


@pytest.mark.parametrize(
    ("settings", "bobs_statuses"),
    [({"api_key": ["sk-alice", "sk-bob"]}, [404, 400]), ({"engine_key": "sk-alice"}, [401, 401])],
    ids=["our keys", "the engine's key"],
)
async def test_both_routes_are_as_closed_as_the_others(tokenizer, settings, bobs_statuses):
    async with scripted(tokenizer, **settings) as proxy:
        stored = (await proxy.send(RESPONSES, request_body(RESPONSES), headers=ALICE)).wire["id"]

        async def statuses(headers):
            listing = await proxy.http.get(f"{RESPONSES}/{stored}/input_items", headers=headers)
            count = await proxy.http.post(COUNT, json={"previous_response_id": stored}, headers=headers)
            return [listing.status_code, count.status_code]

        assert [await statuses(each) for each in (ALICE, BOB, {})] == [[200, 200], bobs_statuses, [401, 401]]


@pytest.mark.parametrize("nodes", [0, 3], ids=["alone", "cluster"])
async def test_what_an_earlier_release_stored_opens_on_every_route(tokenizer, nodes):
    [stored] = (json.loads(value)["data"] for key, value in VERSION_1.items() if ":response:" in key)
    url = f"{RESPONSES}/{stored['id']}"
    with ExitStack() as stack:
        address = stack.enter_context(valkey_cluster(nodes))[0] if nodes else stack.enter_context(valkey())
        server = stack.enter_context((redis.RedisCluster if nodes else redis.Redis).from_url(address))
        for key, value in VERSION_1.items():
            server.set(key, value)
        async with scripted(tokenizer, store=address) as proxy:
            proxy.http.headers.update(ALICE)
            assert read_body(RESPONSES, (await proxy.http.get(url)).json()).wire == stored

            listing = ResponseItemList.model_validate((await proxy.http.get(f"{url}/input_items?order=asc")).json())
            kinds = ["message", "reasoning", "message", "function_call", "function_call_output"]
            assert [item.type for item in listing.data] == kinds

            body = request_body(RESPONSES, "Thanks.", tools=[WEATHER], previous_response_id=stored["id"])
            reply, prompt = await proxy.send(RESPONSES, body), proxy.prompt
            assert all(text in prompt for text in ["Paris?", "Looking.", '"city": "Paris"', "Sun.", "Sunny."])
            assert reply.wire["store"]
            assert (await proxy.http.post(COUNT, json=body)).json()["input_tokens"] == reply.tokens[0]

            items = [item.to_dict() for item in listing.data] + [{"id": stored["output"][0]["id"]}, *body["input"]]
            assert (await proxy.ask(RESPONSES, tools=[WEATHER], input=items)).ending == "stop"
            assert proxy.prompt == prompt

            assert (await proxy.http.delete(url)).json()["deleted"]
            assert (await proxy.http.get(f"{url}/input_items")).status_code == 404
        assert not any(map(server.exists, VERSION_1))
