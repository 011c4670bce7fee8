"""Rich requests with seeded random changes. Each is answered or refused, and never gives a 500 or hangs."""

import copy
import json
import os
import random

from tests.bodies import WEATHER, request_body
from tests.replies import CHAT, MESSAGES, RESPONSES, read_error

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))

SCHEMA = {"type": "object", "properties": {"ok": {"$ref": "#/$defs/ok"}}, "$defs": {"ok": {"enum": [1, "a"]}}}
GRAMMAR = {"syntax": "regex", "definition": "a+"}
SAMPLING = {"temperature": 1, "top_k": 3, "seed": 1, "stream": True, "chat_template_kwargs": {"a": 1}}
TEXT = {"type": "text", "text": "Hi"}
FUNCTION = {"name": "get_weather", "arguments": '{"city": "Paris"}'}

RICH = {
    CHAT: {
        "messages": [
            {"role": "developer", "content": [TEXT], "name": "ana"},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"id": "a", "function": FUNCTION}]},
            {"role": "tool", "tool_call_id": "a", "content": "Sun."},
        ],
        "tools": [
            {"type": "function", "function": WEATHER | {"strict": True}},
            {"type": "custom", "custom": {"name": "sql", "format": {"type": "grammar", "grammar": GRAMMAR}}},
        ],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [{"function": {"name": "get_weather"}}]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "n": 2,
        "stop": ["x"],
        "logit_bias": {"1": 1},
        "logprobs": True,
        "top_logprobs": 1,
        "typical_p": 1,
        "thinking": {"type": "enabled", "budget_tokens": 9},
    },
    RESPONSES: {
        "instructions": "Hi",
        "input": [
            {"type": "additional_tools", "tools": [{"type": "function", "name": "ping"}]},
            {"role": "user", "content": [TEXT | {"type": "input_text"}]},
            {"type": "agent_message", "content": [TEXT, {"type": "encrypted_content", "encrypted_content": "Hi"}]},
            {"type": "reasoning", "summary": [TEXT], "content": [], "encrypted_content": "tokensieve.v1.SG0u"},
            {"type": "function_call", "call_id": "a", "namespace": "sky", **FUNCTION},
            {"type": "custom_tool_call", "call_id": "b", "name": "sql", "input": "aa"},
            {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
        ],
        "tools": [
            {"type": "namespace", "name": "sky", "description": "Sky.", "tools": [{"type": "function", **WEATHER}]},
            {"type": "custom", "name": "sql", "format": {"type": "grammar", **GRAMMAR}},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "sql"}]},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        "reasoning": {"effort": "low", "context": "current_turn"},
        "include": ["x", "message.output_text.logprobs"],
        "top_logprobs": 1,
        "logit_bias": {"1": 1},
        "truncation": "auto",
        "request_id": "fuzz",
        "metadata": {"a": "b"},
        "previous_response_id": None,
    },
    MESSAGES: {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Paris"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}, TEXT]},
            {
                "role": "system",
                "clear_at": "next_user_message",
                "output_config": {"effort": "low"},
                "content": [
                    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "ping"}}},
                    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ping"}},
                ],
            },
        ],
        "tools": [{"name": "get_weather", "input_schema": WEATHER["parameters"]}, {"type": "bash_1", "name": "bash"}],
        "tool_choice": {"type": "auto", "name": "get_weather", "disable_parallel_tool_use": True},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "thinking": {"type": "adaptive"},
        "stop_sequences": ["x"],
    },
}

ODD = [None, True, False, 0, -1, 1.5, 1e308, 2**63, 10**400, "", " ", "\ud800", "\x00", "(", "#", "{{ 1 }}", "x" * 3000]
ODD += [[], {}, [[]], [{}], [None], {"type": {}}, {"type": ["a"]}, "<|im_end|>", "<tool_call>", "required", "tool"]
ODD += ["assistant", "item_reference", "image_url", "image", "namespace", json.loads("[" * 110 + "]" * 110)]


def slots(value):
    """Every container, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def mutated(rng, body):
    body = copy.deepcopy(body)
    for _ in range(rng.randint(1, 3)):
        everywhere = list(slots(body))
        (container, key), (other, other_key) = rng.choices(everywhere, k=2)
        roll = rng.random()
        if roll < 0.2:
            del container[key]
        else:
            container[key] = copy.deepcopy(other[other_key] if roll < 0.4 else rng.choice(ODD))
    raw = bytearray(json.dumps(body).encode())
    if rng.random() < 0.1:
        at = rng.randrange(len(raw))
        raw[at : at + rng.choice([0, 1, len(raw)])] = rng.randbytes(rng.randrange(3))
    return bytes(raw)


async def test_no_body_gives_a_500(proxy, path):
    proxy.engine.script('{"ok": 1}')
    rich = request_body(path) | SAMPLING | RICH[path]
    assert (await proxy.send(path, rich)).text == '{"ok": 1}'
    statuses = set()
    for seed in range(ROUNDS):
        raw = mutated(random.Random(seed), rich)
        response = await proxy.http.post(path, content=raw)
        assert response.status_code < 500 and "internal_error" not in response.text, (seed, raw, response.text)
        if not response.is_success:
            assert read_error(path, response.json())["message"]
        elif path == RESPONSES:
            assert (await proxy.http.get(f"{path}/fuzz/input_items")).status_code == 200, (seed, raw)
        statuses.add(response.status_code)
    assert statuses >= {200, 400}
