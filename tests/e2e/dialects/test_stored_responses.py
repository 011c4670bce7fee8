"""Continuing, getting and deleting stored responses, across keys, stores and replicas."""

import asyncio
from contextlib import ExitStack

import openai
import pytest

from tests.bodies import WEATHER, request_body
from tests.e2e.dialects.sdks import openai_client
from tests.replies import RESPONSES
from tests.scripted import call, scripted, thought
from tests.serving import child, free_port
from tests.valkey import valkey

FIRST_TURN = thought("Hm.") + "Looking." + call("get_weather", city="Paris")
HISTORY = (
    f"<|im_start|>user\nWhat is the weather in Paris?<|im_end|>\n<|im_start|>assistant\n{FIRST_TURN}<|im_end|>\n"
    "<|im_start|>tool\nSun.<|im_end|>\n<|im_start|>assistant\n"
)


async def first_turn(proxy, stream=False, headers=None, **fields):
    """The response, and the item that answers its call."""
    proxy.engine.script(FIRST_TURN, "Sunny.")
    body = request_body(RESPONSES, tools=[WEATHER], stream=stream, **fields)
    reply = await proxy.send(RESPONSES, body, headers=headers)
    result = {"type": "function_call_output", "call_id": reply.call_ids[0], "output": "Sun."}
    return reply.wire[-1]["response"] if stream else reply.wire, result


def next_turn(*items, **fields):
    return request_body(RESPONSES, tools=[WEATHER], input=list(items), **fields)


async def test_previous_response_id_brings_the_history_but_not_the_instructions(proxy, stream):
    response, result = await first_turn(proxy, stream, instructions="Be brief.")
    second = await proxy.send(RESPONSES, next_turn(result, previous_response_id=response["id"]))
    assert proxy.prompt.endswith(HISTORY) and "Be brief." not in proxy.prompt
    await proxy.http.delete(f"{RESPONSES}/{response['id']}")
    await proxy.ask(RESPONSES, "Thanks.", tools=[WEATHER], previous_response_id=second.wire["id"])
    assert f"{HISTORY}Sunny.<|im_end|>\n<|im_start|>user\nThanks." in proxy.prompt


async def test_item_references_stand_for_their_items(proxy, stream):
    response, result = await first_turn(proxy, stream)
    references = [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
    await proxy.send(RESPONSES, next_turn(*request_body(RESPONSES)["input"], *references, result))
    assert proxy.prompt.endswith(HISTORY)


async def test_reasoning_survives_in_encrypted_content_alone_on_a_proxy_that_never_saw_it(proxy, tokenizer):
    response, result = await first_turn(proxy, store=False)
    reasoning, *rest = response["output"]
    encoded = {"type": "reasoning", "summary": [], "encrypted_content": reasoning["encrypted_content"]}
    async with scripted(tokenizer, store="off") as other:
        await other.send(RESPONSES, next_turn(*request_body(RESPONSES)["input"], encoded, *rest, result))
    assert other.prompt.endswith(HISTORY)


async def test_the_sdk_gets_and_deletes(proxy):
    async with openai_client(proxy.url, "sk-alice") as client:
        created = await client.responses.create(model="fake-model", input="Hi", metadata={"run": "7"})
        assert await client.responses.retrieve(created.id) == created
        await client.responses.delete(created.id)
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(created.id)


async def test_one_callers_key_never_reads_anothers(tokenizer):
    alice, bob = ({"Authorization": f"Bearer {key}"} for key in ("sk-alice", "sk-bob"))
    async with scripted(tokenizer, api_key=["sk-alice", "sk-bob"]) as proxy:
        response, result = await first_turn(proxy, headers=alice)
        url, second = f"{RESPONSES}/{response['id']}", next_turn(result, previous_response_id=response["id"])
        assert (await proxy.http.get(url, headers=bob)).status_code == 404
        assert (await proxy.http.delete(url, headers=bob)).status_code == 404
        assert (await proxy.send(RESPONSES, second, headers=bob)).error["code"] == "previous_response_not_found"
        assert (await proxy.send(RESPONSES, second, headers=alice)).text == "Sunny."


@pytest.mark.parametrize("flood", ["one chain", "many responses", "many second credentials"])
async def test_one_key_cannot_evict_anothers_response(tokenizer, flood):
    alice, bob = ({"Authorization": f"Bearer {key}"} for key in ("sk-alice", "sk-bob"))
    async with scripted(tokenizer, api_key=["sk-alice", "sk-bob"], store_max_bytes=60_000) as proxy:
        hers = (await proxy.send(RESPONSES, request_body(RESPONSES, "Keep this. " * 1000), headers=alice)).wire
        his = []
        for turn in range(30):
            fields = {"previous_response_id": his[-1][0]} if flood == "one chain" and his else {}
            headers = bob | {"x-api-key": f"other-{turn}"} if flood == "many second credentials" else bob
            body = request_body(RESPONSES, "Fill it. " * 220, **fields)
            if (response := (await proxy.send(RESPONSES, body, headers=headers)).wire)["store"]:
                his.append((response["id"], headers))
        statuses = [(await proxy.http.get(f"{RESPONSES}/{name}", headers=sent)).status_code for name, sent in his]
        assert (statuses[0], statuses[-1]) == (404, 200)
        assert (await proxy.http.get(f"{RESPONSES}/{hers['id']}", headers=alice)).json() == hers
        await proxy.send(RESPONSES, request_body(RESPONSES, "More.", previous_response_id=hers["id"]), headers=alice)
        assert "Keep this. " * 999 in proxy.prompt


@pytest.mark.parametrize(
    ("settings", "fields", "words"),
    [
        ({}, {"store": False}, "was not stored"),
        ({"store": "off"}, {}, "--store off"),
        ({"store_max_bytes": 1000}, {}, "was not stored"),
        ({"store": f"redis://127.0.0.1:{free_port()}"}, {}, "response store failed"),
    ],
    ids=["not asked", "off", "too large", "store is down"],
)
async def test_an_unstored_response_says_so_and_cannot_be_continued(tokenizer, settings, fields, words):
    async with scripted(tokenizer, **settings) as proxy:
        response, result = await first_turn(proxy, **fields)
        second = await proxy.send(RESPONSES, next_turn(result, previous_response_id=response["id"]))
    assert (response["status"], response["store"]) == ("completed", False)
    assert words in second.error["message"] and len(proxy.engine.generations) == 1


async def test_a_second_process_takes_the_second_turn(tokenizer):
    with ExitStack() as stack:
        store = stack.enter_context(valkey())
        async with scripted(tokenizer, store=store) as proxy:
            starting = child("serve", "--upstream", proxy.engine.url, "--store", store)
            replica = await asyncio.to_thread(stack.enter_context, starting)
            response, result = await first_turn(proxy, stream=True)
            body = next_turn(result, previous_response_id=response["id"])
            assert (await proxy.http.post(replica.url + RESPONSES, json=body)).json()["status"] == "completed"
            assert proxy.prompt.endswith(HISTORY)
            assert (await proxy.http.get(f"{replica.url}{RESPONSES}/{response['id']}")).json() == response
