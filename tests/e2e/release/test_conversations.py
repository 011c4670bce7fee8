"""A conversation that began on the first release goes on with the prompt that the first release would have made."""

import pytest
import redis

from tests.e2e.release.artefacts import load

STORED = load("stored-responses.json")
TURNS = STORED["turns"]
SESSIONS = load("saved-sessions.json")


@pytest.fixture
def store(store_url):
    """A Valkey that holds only what the first release left in it."""
    with redis.from_url(store_url) as server:
        server.flushall()
        server.mset(STORED["records"])
        yield server


@pytest.fixture
def generate(client, vllm):
    """Gives the reply to a request, and the prompt that the model saw."""

    def send(body, route="/v1/responses"):
        vllm.script("Noted.")
        reply = client.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json(), vllm.generations[-1].prompt

    return send


@pytest.mark.parametrize("turn", TURNS, ids=["first", "second", "third"])
def test_each_response_of_a_chain_is_read_and_continued(client, store, generate, turn):
    assert client.get(f"/v1/responses/{turn['response']['id']}").json() == turn["response"]
    assert generate(turn["next_request"])[1] == turn["next_prompt"]


def test_the_whole_chain_is_listed_and_its_items_can_be_referred_to(client, store, generate):
    last = TURNS[-1]
    items = client.get(f"/v1/responses/{last['response']['id']}/input_items?order=asc").json()["data"]
    references = [{"type": "item_reference", "id": item["id"]} for item in last["response"]["output"]]
    request = last["next_request"]
    _, prompt = generate({**request, "previous_response_id": None, "input": [*items, *references, *request["input"]]})
    assert prompt == last["next_prompt"]


def test_a_new_response_keeps_the_chain_when_the_old_ones_are_deleted(client, store, generate):
    request = TURNS[-1]["next_request"]
    response, _ = generate({**request, "store": True})
    for turn in TURNS:
        assert client.delete(f"/v1/responses/{turn['response']['id']}").json()["deleted"]
    assert not store.exists(*STORED["records"])
    _, prompt = generate({**request, "previous_response_id": response["id"]})
    assert prompt.startswith(TURNS[-1]["next_prompt"] + "Noted.")


@pytest.mark.parametrize("session", SESSIONS.values(), ids=SESSIONS)
def test_reasoning_that_a_client_saved_reaches_the_model(generate, session):
    _, prompt = generate(session["request"], session["route"])
    assert prompt == session["prompt"] and "Två tankar??? 🤔" in prompt
