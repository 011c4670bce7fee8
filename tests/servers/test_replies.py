"""What a server says and counts besides the output stays as it is directly."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers.comparison import QUESTION, Comparison
from tests.servers.examples import NO_THINKING, PARIS, THOUGHT, TOOLS, after_thought, written
from tests.servers.fields import COUNTING
from tests.servers.models import JSON_CALLER, TAG_CALLER
from tests.servers.outcome import Choice
from tests.serving import CLIENT

with_stop_reasons = pytest.mark.models(JSON_CALLER, TAG_CALLER, servers=["vllm", "vllm-rust", "sglang"])
SUCCESSES = ("vllm:request_success_total", "sglang:num_requests_total")
ABORTS = ("sglang:num_aborted_requests_total",)


def counted(server):
    """Requests that ended well, and those that were aborted."""
    time.sleep(0.2)
    families = text_string_to_metric_families(CLIENT.get(f"{server.url}/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    is_abort = [sample.name in ABORTS or sample.labels.get("finished_reason") == "abort" for sample in samples]
    return (
        sum(
            each.value
            for each, aborted in zip(samples, is_abort, strict=True)
            if each.name in SUCCESSES and not aborted
        ),
        sum(each.value for each, aborted in zip(samples, is_abort, strict=True) if aborted),
    )


@with_stop_reasons
def test_a_stop_string_is_a_success_in_the_servers_metrics(compare, server, route):
    requests = [(COUNTING, NO_THINKING)]
    if route.mode == "raw" and (route.has_folder or server.name != "sglang"):
        requests += [(after_thought(COUNTING), {}), (COUNTING, {"tools": TOOLS, **NO_THINKING})]
    successes, aborts = counted(server)
    for script, fields in requests:
        ours = compare.ours(script, stop=["ree fo"], delay=0.005, **fields)
        assert (ours.reply.text, len(ours.generations)) == ("one two th", 1)
        assert (ours.said("stop_reason") or ours.said("matched_stop")) == ["ree fo"]
    assert counted(server) == (successes + len(requests), aborts)


@with_stop_reasons
def test_a_stop_string_ends_neither_reasoning_nor_a_call(compare, model):
    script = f"<think>\n{COUNTING}, and {COUNTING}\n</think>\n\n{written(model, PARIS)}"
    whole = compare.ours(script, tools=TOOLS)
    for stop in ("ree fo", "Par"):
        ours = compare.ours(script, tools=TOOLS, stop=[stop])
        assert ours.reply == Choice("", f"{COUNTING}, and {COUNTING}", [PARIS], "tool_calls")
        assert ours.tokens == whole.tokens and stop not in ours.said("stop_reason") + ours.said("matched_stop")


@with_stop_reasons
def test_a_stop_string_in_reasoning_leaves_the_limit_and_the_answers_stop(compare):
    script = f"<think>\n{COUNTING}\n</think>\n\n{COUNTING}"
    assert compare.ours(script, stop=["ree fo"]).reply == Choice("one two th", COUNTING)
    for limit in (6, 8):
        cut = compare.ours(script, stop=["ree fo"], max_tokens=limit)
        assert (cut.reply, cut.tokens) == (compare.ours(script, max_tokens=limit).reply, limit)


@with_stop_reasons
def test_a_match_that_does_not_count_loses_no_text(compare, model):
    call = ("get_weather", {"city": "a 🦩 b"})
    ours = compare.ours(f"<think>\nQ: 🎉 ok\n</think>\n\n{written(model, call)}", tools=TOOLS, stop=["a "])
    assert (ours.reply.reasoning, ours.reply.calls) == ("Q: 🎉 ok", [call])
    assert compare.ours("<think>\nQ: 🎉 ok\n</think>\n\nFine.", stop=["Q: "]).reply == Choice("Fine.", "Q: 🎉 ok")
    assert compare.ours("one two<|python_tag|> three", stop=["<"], **NO_THINKING).reply == Choice("one two three")


@with_stop_reasons
def test_a_stop_string_may_begin_with_the_line_break_after_a_call(compare, model):
    script, fields = written(model, PARIS) + "\nObservation: sunny", {"tools": TOOLS, **NO_THINKING}
    assert compare.ours(script, stop=["\nObservation"], **fields).reply == Choice("", "", [PARIS], "tool_calls")
    assert compare.ours(script, stop=["\nOther"], **fields).reply.text == "Observation: sunny"


@with_stop_reasons
def test_a_stop_string_adds_no_token(compare):
    for stop in ("thr", "three"):
        assert compare.same(COUNTING, stop=[stop], max_tokens=4, delay=0.005, **NO_THINKING).text == "one two"


@pytest.mark.models(JSON_CALLER, servers=["vllm", "sglang"])
def test_min_tokens_holds_back_a_stop_string_where_it_does_directly(compare):
    assert compare.same(COUNTING, stop=["two three"], min_tokens=2, **NO_THINKING).text == "one"
    for least in (2, 3, 4):
        script = "one two three four five three six"
        assert compare.same(script, stop=["three"], min_tokens=least, **NO_THINKING).text.startswith("one two")


@pytest.mark.models(JSON_CALLER, servers=["vllm", "sglang"])
def test_a_stop_token_ends_even_reasoning(compare, server):
    assert compare.same(after_thought("Sunny."), stop_token_ids=server.vocabulary.encode(" asked")).text == ""


@pytest.mark.models(JSON_CALLER)
def test_the_servers_own_reply_fields_stay(compare, server):
    direct, ours = compare.both(after_thought("Sunny."))
    for name in ("stop_reason", "matched_stop", *(["system_fingerprint"] if "vllm" in server.name else [])):
        assert ours.said(name)[-1:] == direct.said(name)[-1:]
    for name in ("reasoning", "reasoning_content", "timings"):
        assert bool(ours.said(name)) == bool(direct.said(name))
    assert ours.usage.keys() >= direct.usage.keys()
    assert ours.said("prompt_token_ids") == ours.said("token_ids") == []


@pytest.mark.models(JSON_CALLER, servers=["vllm"])
def test_a_router_gets_the_servers_load_and_its_own_id(compare):
    headers = {"endpoint-load-metrics-format": "TEXT", "X-Request-Id": "order-17"}
    direct, ours = compare.both(after_thought(written(JSON_CALLER, PARIS)), tools=TOOLS, headers=headers)
    assert ours.reply == direct.reply
    assert ours.events[0]["id"] == direct.events[0]["id"] == "chatcmpl-order-17"
    assert ours.headers.get("endpoint-load-metrics") == direct.headers.get("endpoint-load-metrics")
    assert ("endpoint-load-metrics" in ours.headers) != compare.stream


@pytest.mark.models(JSON_CALLER, servers=["vllm", "sglang"])
def test_harmless_routes_answer_as_directly(server, proxies, route):
    urls = server.url, proxies(route).url
    questions = {"/tokenize": {"messages": QUESTION}, "/detokenize": {"tokens": [9, 10]}}
    for path, body in questions.items():
        direct, ours = (CLIENT.post(url + path, json=body | {"model": server.model_id}) for url in urls)
        assert (ours.status_code, ours.json()) == (200, direct.json())
    for path in ("/ping", "/version", "/load", "/model_info"):
        direct, ours = (CLIENT.get(url + path) for url in urls)
        assert (ours.status_code, ours.content) == (direct.status_code, direct.content)


@pytest.mark.models(JSON_CALLER, servers=["vllm", "sglang"], modes=["raw"])
def test_each_key_and_salt_has_a_cache_of_its_own(server, proxies, route):
    # The routes share a server, so each needs keys that have cached nothing yet.
    url = proxies(route, "--api-key", f"first-{route}", "--api-key", f"second-{route}").url
    prompt = [{"role": "user", "content": COUNTING * 20}]

    def cached(key, **fields):
        def hits():
            families = text_string_to_metric_families(CLIENT.get(f"{server.url}/metrics").text)
            names = ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total")
            return sum(sample.value for family in families for sample in family.samples if sample.name in names)

        before = hits()
        server.play("Hello")
        body = {"messages": prompt, **NO_THINKING, **fields}
        CLIENT.post(f"{url}/v1/chat/completions", json=body, headers={"x-api-key": f"{key}-{route}"}).raise_for_status()
        return hits() > before

    first_and_again = [False, True]
    assert [cached("first"), cached("first")] == first_and_again
    assert [cached("second"), cached("second")] == first_and_again
    assert [cached("first", cache_salt="pepper"), cached("first", cache_salt="pepper")] == first_and_again
    assert not cached("second", cache_salt="pepper")


@pytest.mark.models(JSON_CALLER, servers=["llama.cpp"])
def test_llama_cpps_own_fields(compare):
    assert compare.same(COUNTING, n_predict=3, max_tokens=None, **NO_THINKING).text == "one two three"
    assert compare.same(COUNTING, max_tokens=-1, **NO_THINKING).text == COUNTING
    assert compare.same(after_thought("Sunny."), reasoning_format="none") == Choice(after_thought("Sunny."))
    # Directly, the grammar would leave no room to reason.
    assert compare.ours(after_thought("It is 12."), grammar="root ::= [0-9] [0-9]").reply == Choice("12", THOUGHT)


@pytest.mark.models(JSON_CALLER, servers=["llama.cpp"])
def test_logprobs_beside_tools_work_unstreamed(server, proxies, route):
    """Its chat route refuses them in a stream."""
    for outcome in Comparison(server, proxies(route), stream=False).both(
        "Hi", tools=TOOLS, logprobs=True, **NO_THINKING
    ):
        assert outcome.said("logprobs")[0]["content"][0]["token"] == "Hi"
