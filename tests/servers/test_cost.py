"""What makes the server cheaper behind us changes nothing that a client or the engine can see."""

import asyncio
import time

import httpx
import pytest

from tests.servers.comparison import QUESTION, Comparison, Route, proxy_for
from tests.servers.examples import HISTORY, NO_THINKING, PARIS, TOOLS, after_thought, tool, written
from tests.servers.launch import PLUGS, launch
from tests.servers.models import JSON_CALLER
from tests.servers.outcome import outcome_of

pytestmark = pytest.mark.models(JSON_CALLER, servers=["vllm", "vllm-rust", "sglang"], modes=["raw"])

WITH_FOLDER = Route("raw", has_folder=True)
PROSE = "Après la pluie, 晴れ 🌤 and then more words. " * 12


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 70}, {"seed": 1, "top_k": 5}, {"stop_token_ids": [13]}], ids=str)
def test_an_unstreamed_reply_comes_in_few_events_and_is_exact(server, proxies, route, fields):
    script, fields = after_thought(PROSE + written(server.model, PARIS)), {"tools": TOOLS, "max_tokens": 400, **fields}
    paced, plain = (
        Comparison(server, proxies(route, *flags), stream=False).ours(script, **fields)
        for flags in ((), ("--pacing", "off"))
    )
    assert (paced.reply, paced.tokens) == (plain.reply, plain.tokens)
    for outcome in (paced, plain):
        outcome.usage.pop("prompt_tokens_details", None)  # The second finds the first's prompt in the cache.
    assert paced.usage == plain.usage
    assert paced.events[0]["choices"][0].keys() == plain.events[0]["choices"][0].keys()
    assert paced.events[0].keys() == plain.events[0].keys()
    asked = paced.generations[0].sampling, plain.generations[0].sampling
    intervals = [each.pop("stream_interval", None) for each in asked]
    assert asked[0] == asked[1]
    # SGLang returns ids only where the model's folder can be read.
    is_seen = server.name != "sglang" or route.has_folder
    assert intervals == [64 if is_seen else None, None]


def test_a_client_that_leaves_a_paced_reply_stops_its_generation(server, proxies):
    server.play(PROSE * 10, delay=0.01)
    body = {"model": server.model_id, "messages": QUESTION, "max_tokens": 2000}
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(f"{proxies(WITH_FOLDER).url}/v1/chat/completions", json=body, timeout=1, trust_env=False)
    counts = [-2, -1]
    while counts[-1] != counts[-2]:
        time.sleep(0.5)
        counts.append(len(server.generations[0].tokens))
    assert counts[-1] < len(server.vocabulary.encode(PROSE * 10)) // 2


def test_streams_under_load_are_whole(server, proxies):
    async def crowd(count):
        async with httpx.AsyncClient(base_url=proxies(WITH_FOLDER).url, trust_env=False, timeout=120) as client:
            body = {"messages": QUESTION, "stream": True, "stream_options": {"include_usage": True}, **NO_THINKING}
            body |= {"max_tokens": 400}
            replies = await asyncio.gather(*(client.post("/v1/chat/completions", json=body) for _ in range(count)))
            return [outcome_of(reply, []) for reply in replies]

    server.recite(PROSE)
    outcomes = [*asyncio.run(crowd(8)), *asyncio.run(crowd(8)), *asyncio.run(crowd(1))]
    assert {(each.reply.text, each.tokens) for each in outcomes} == {
        (PROSE.strip(), len(server.vocabulary.encode(PROSE)) + 1)
    }
    assert server.generations[-1].sampling.get("stream_interval") is None, "a lone stream goes token by token"


SHAPES = [
    {"messages": HISTORY, "tools": TOOLS},
    {"messages": HISTORY, "tools": TOOLS, **NO_THINKING},
    {"tools": [tool("one", {"type": "object"}, strict=True), {"type": "function", "function": {"name": "bare"}}]},
    {"tools": [{"function": {"parameters": {}, "description": "Ünusual <order>", "name": "a"}, "type": "function"}]},
    {"messages": [{"role": "system", "content": " Be brief. "}, *QUESTION], "reasoning_effort": "low"},
]


LONG_TOOL = {"type": "function", "function": {"name": "manual", "description": "It has many pages. " * 250}}
"""It makes a request long enough to be rendered by the proxy."""


def test_a_known_kind_of_request_is_rendered_here_into_the_servers_own_ids(server):
    with proxy_for(server, WITH_FOLDER) as proxy:
        compare = Comparison(server, proxy, stream=True)
        for fields in SHAPES * 3:
            compare.both("Hello!", **fields | {"tools": [*fields.get("tools", ()), LONG_TOOL]})
        assert "rendered here" in proxy.output() and "differs" not in proxy.output()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vllm", "sglang"])
@pytest.mark.parametrize("own", ["template", "variables"])
def test_an_operators_own_template_and_variables_are_kept(name, own, tmp_path):
    """Each differs from the model's files only for some requests, which no probe is among."""
    usual = (PLUGS.with_name("templates") / JSON_CALLER.template).read_text()
    (path := tmp_path / "own.jinja").write_text(
        usual.replace("message.content or ''", "(message.content or '') | replace('Windy', 'X')")
    )
    variables = '{"documents": [{"text": "The house rules."}]}'
    flags = ["--chat-template", path] if own == "template" else ["--default-chat-template-kwargs", variables]
    sunny, windy = ([*HISTORY[:-1], HISTORY[-1] | {"content": text}] for text in ("Sunny.", "Windy."))
    with launch(name, JSON_CALLER, *flags) as server, proxy_for(server, WITH_FOLDER) as proxy:
        compare = Comparison(server, proxy, stream=False)
        for messages in [sunny, sunny, sunny, windy, windy, sunny]:
            compare.both("Hello!", messages=messages, tools=[*TOOLS, LONG_TOOL])
        assert proxy.output().count("differs") == (own == "template")
