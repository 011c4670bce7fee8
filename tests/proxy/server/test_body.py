"""A request body is parsed exactly, and refused if it is too deep or holds too much."""

import json
import random
import sys

import pytest

from proxy.errors import ApiError
from proxy.server import body as body_module
from proxy.server.body import estimate_cost, parse
from tests.proxy.server.bodies import CHAT, MESSAGES, RESPONSES, after_a_call, body


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_saved_by_any_editor_is_read(encoding):
    assert parse('{"city": "Malmö"}\r\n'.encode(encoding), 8) == {"city": "Malmö"}


def test_long_integers_stay_exact():
    assert parse(b'{"id": 123456789012345678901234567890}', 8) == {"id": 123456789012345678901234567890}


def test_half_an_emoji_becomes_a_replacement_character_and_a_whole_one_stays():
    assert parse(rb'{"\udc00": ["cut \ud83d", "whole \ud83d\ude00"]}', 8) == {"\ufffd": ["cut \ufffd", "whole 😀"]}


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n "b" 2}', "line 2 column 6"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"a": NaN}', "not finite"),
        (b'{"a": [1e999]}', "not finite"),
        (b'{"a": [[[1]]]}', "--max-depth"),
        pytest.param(b"[" * 200_000, "--max-depth", id="past the parser's own limit"),
        pytest.param(b'{"a": ' + b"9" * 50_000 + b"}", "digits", id="an integer that takes quadratic time"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(raw, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        parse(raw, 3)
    assert refusal.value.status == 400


def test_nesting_up_to_the_limit_is_read():
    assert parse(b'{"a": [[1]]}', 3) == {"a": [[1]]}


def random_json(rng, depth=0):
    def text():
        return "".join(rng.choices('",\\[{}]: aé字😀\n', k=rng.randrange(8)))

    kind = rng.randrange(5 if depth < 4 else 3)
    if kind < 3:
        return [text(), rng.random(), None][kind]
    members = [random_json(rng, depth + 1) for _ in range(rng.randrange(1, 5))]
    return members if kind == 3 else {f"{at}{text()}": member for at, member in enumerate(members)}


def count_values(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(count_values, members))


@pytest.mark.parametrize("window", [1, 2, 7, 4096])
def test_the_estimate_counts_what_the_parser_finds(monkeypatch, window):
    monkeypatch.setattr(body_module, "_WINDOW_BYTES", window)
    rng = random.Random(window)
    for _ in range(300):
        value = random_json(rng)
        raw = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        cost, widest = estimate_cost(raw, 10**6), max(json.dumps(value, ensure_ascii=False))
        assert cost.values == count_values(value), raw
        assert cost.width >= (sys.getsizeof(widest * 2000) - sys.getsizeof(widest * 1000)) // 1000, raw


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/v1/completions", "/tokenize"])
async def test_a_flood_of_values_is_refused_and_commas_in_a_text_are_not(proxy, path):
    client = await proxy(max_values=1000)
    refusal = await client.post(path, json=body(path, metadata=[{}] * 1000))
    assert refusal.status_code == 413
    assert "--max-values" in refusal.json()["error"]["message"]
    request = body(path, '1,"[{' * 600) if path != "/v1/completions" else {"prompt": '1,"[{' * 600}
    assert (await client.post(path, json=request)).status_code == 200


async def test_values_in_the_arguments_of_a_past_call_count_too(proxy):
    client = await proxy(max_values=1000)
    for count, status in [(300, 200), (1000, 413)]:
        reply = await client.post(CHAT, json=body(messages=after_a_call(json.dumps({"rows": [{}] * count}))))
        assert (reply.status_code, "--max-values" in reply.text) == (status, status == 413)


@pytest.mark.parametrize(("path", "field"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")])
async def test_too_many_messages_are_refused(proxy, path, field):
    client, message = await proxy(max_messages=3), {"role": "user", "content": "Hi"}
    assert (await client.post(path, json=body(path) | {field: [message] * 3})).status_code == 200
    refusal = await client.post(path, json=body(path) | {field: [message] * 4})
    assert (refusal.status_code, "--max-messages" in refusal.text) == (400, True)
