"""The engine's wire: vLLM's completions, and the constraint."""

import asyncio
import json
import threading

import aiohttp
import pytest

from tests.engine_adapter.local import tiny
from tests.engine_adapter.local.served import complete, post, served, stream
from tests.engine_adapter.local.tiny import CALL, EOS, THINK, UNTHINK

TOKENIZER = tiny.tokenizer()
PROMPT = tiny.prompt(20)


@pytest.fixture(scope="module")
def url(llama):
    with served(llama) as (url, _):
        yield url


def saying(grammar, **fields):
    return {"prompt": PROMPT, "constraint": {"grammar": f"start: {grammar}", **fields}}


async def test_a_stream_and_a_whole_reply_are_transformers_tokens(url, llama):
    expected = tiny.generate(tiny.reference(llama), PROMPT, 20)
    body = {"prompt": PROMPT, "max_tokens": 20, "ignore_eos": True, "logprobs": 2}
    (whole,) = (await complete(url, **body))["choices"]
    *events, last = await stream(url, **body, stream_options={"include_usage": True})
    steps = [event["choices"][0] for event in events]

    assert whole["token_ids"] == [id for step in steps for id in step["token_ids"]] == expected
    assert (
        whole["text"] == "".join(step["text"] for step in steps) == TOKENIZER.decode(expected, skip_special_tokens=True)
    )
    assert [step["finish_reason"] for step in steps] == [None] * (len(steps) - 1) + ["length"]
    logprobs = whole["logprobs"]
    streamed = [value for step in steps for value in step["logprobs"]["token_logprobs"]]
    assert logprobs["token_logprobs"] == pytest.approx(streamed, abs=1e-4)
    assert logprobs["token_logprobs"] == [max(top.values()) for top in logprobs["top_logprobs"]]
    assert last["choices"] == []
    assert last["usage"] == {
        "prompt_tokens": 20,
        "completion_tokens": 20,
        "total_tokens": 40,
        "prompt_tokens_details": {"cached_tokens": 16},
    }


async def test_text_is_tokenised_and_output_runs_to_the_end_of_the_context(url):
    text = "the sea " * 250
    length = len(TOKENIZER.encode(text))
    usage = (await complete(url, prompt=text, logit_bias={"9": 100}))["usage"]
    assert (usage["prompt_tokens"], usage["total_tokens"]) == (length, 1024)


async def test_choices_differ_and_a_seed_repeats_them(url):
    body = {"prompt": PROMPT, "n": 3, "max_tokens": 8, "top_p": 0.95, "ignore_eos": True}
    first, second, unseeded = [(await complete(url, **body, seed=seed))["choices"] for seed in (2**70, 2**70, None)]
    assert first == second != unseeded
    assert [choice["index"] for choice in first] == [0, 1, 2]
    assert len({tuple(choice["token_ids"]) for choice in first}) == 3


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "#"),
        ({"skip_special_tokens": False}, "#<|call|>"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "#<|call|><think>"),
    ],
)
async def test_the_stop_token_is_in_the_ids_and_in_the_text_only_if_asked(url, fields, text):
    (choice,) = (await complete(url, **saying(f'"#" <[1]> <[{THINK}]>'), stop_token_ids=[THINK], **fields))["choices"]
    assert (choice["text"], choice["token_ids"][1:]) == (text, [1, THINK])
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", THINK)


async def test_characters_leave_whole_and_a_cut_one_is_not_lost(llama):
    with served(llama, draft_tokens=0) as (url, _):
        texts = [event["choices"][0]["text"] for event in await stream(url, **saying('"é 😀"'))]
        cut = await complete(url, **saying('"é 😀"'), max_tokens=4)
    assert texts == ["", "é", " ", "", "", "", "😀", ""]
    assert cut["choices"][0]["text"] == "é \ufffd"


async def test_each_choice_reasons_within_its_budget_and_then_follows_the_grammar(url):
    grammar = f'<[{CALL}]> %json {{"enum": ["calm", "wind"]}}'
    body = saying(grammar, phase="reasoning", closers=[[UNTHINK]], budget=2)
    # The model wants to stop and never wants to close, so only the budget can end its reasoning.
    bias = {str(EOS): 100, str(UNTHINK): -100}
    for choice in (await complete(url, **body, n=4, temperature=1, logit_bias=bias))["choices"]:
        ids = choice["token_ids"]
        assert ids[2:4] == [UNTHINK, CALL] and ids.index(EOS) == len(ids) - 1
        assert json.loads(TOKENIZER.decode(ids[4:-1])) in ("calm", "wind")


async def test_mtp_steps_are_single_events_and_end_at_a_stop_token_in_mid_draft(with_mtp):
    reference, prompts = tiny.reference(with_mtp), [tiny.prompt(10, seed) for seed in range(3)]
    expected = [tiny.generate(reference, prompt, 24) for prompt in prompts]
    with served(with_mtp) as (url, engine):

        async def steps(prompt, **fields):
            events = await stream(url, prompt=prompt, max_tokens=24, ignore_eos=True, **fields)
            return [event["choices"][0]["token_ids"] for event in events]

        together = await asyncio.gather(*map(steps, prompts))
        assert [[id for step in each for id in step] for each in together] == expected
        assert tiny.counted(engine, "accepted_draft_tokens", drafter="mtp") > 10
        stop = next(step[1] for step in await steps(prompts[0]) if len(step) > 2)
        stopped = await steps(prompts[0], stop_token_ids=[stop])
    assert [id for step in stopped for id in step] == expected[0][: expected[0].index(stop) + 1]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], [2]]}, "prompt"),
        ({"prompt": [tiny.WIDTH]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [2**70]}, "prompt"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"n": 100}, "n"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
        ({"stop": ["x"]}, "stop"),
        ({"constraint": {}}, "constraint"),
        (saying("missing"), "constraint"),
        (saying('"a"', phase="reasoning"), "constraint"),
        (saying('"a"', closers=[[]]), "constraint"),
        (saying('"a"', closers=[[9999]]), "constraint"),
        (saying('"a"', closers=[[EOS]]), "constraint"),
        (saying('"a"', budget=-1), "constraint"),
    ],
    ids=str,
)
async def test_bad_input_is_a_400_that_names_the_field(url, body, param):
    async with post(url, **{"prompt": PROMPT, "stream": True} | body) as response:
        assert (response.status, (await response.json())["error"]["param"]) == (400, param)


async def test_a_web_page_is_refused(url):
    async with aiohttp.request(
        "POST", f"{url}/v1/completions", json={"prompt": [5]}, headers={"Origin": "null"}
    ) as reply:
        assert reply.status == 403


async def test_a_prompt_that_fills_the_context_is_refused(url):
    assert (await complete(url, prompt=[5] * 1024))["error"]["code"] == "context_length_exceeded"


async def test_extreme_settings_are_served(url):
    body = {"top_k": 2**70, "max_tokens": 2**70, "temperature": 1e-30, "repetition_penalty": 0.001, "min_p": 1}
    assert (await complete(url, prompt=[5] * 1020, ignore_eos=True, **body))["usage"]["completion_tokens"] == 4


async def test_a_constraint_that_fails_in_mid_stream_is_an_error_event(url):
    (hash_sign,) = TOKENIZER.encode("#")
    *_, last = await stream(url, **saying('/[ab]/ "#" /[ab]/'), stop_token_ids=[hash_sign])
    assert last["error"]["param"] == "constraint"


async def test_a_full_queue_is_refused_and_a_client_that_leaves_frees_its_place(llama, monkeypatch):
    with served(llama, capacity=2, max_batch=1) as (url, engine):
        permits, step = threading.Semaphore(0), engine.step
        monkeypatch.setattr(engine, "step", lambda: permits.acquire(timeout=10) and step())
        async with post(url, prompt=PROMPT, n=2, stream=True), post(url, prompt=PROMPT) as refused:
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        async with asyncio.timeout(10):
            while not all(sequence.cancelled for sequence in engine.scheduler.waiting):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        permits.release(100)
        assert (await complete(url, prompt=PROMPT, max_tokens=1))["choices"]
        assert tiny.counted(engine, "generated_tokens") == 1


async def test_models_health_and_metrics(url, llama):
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        (entry,) = (await (await session.get("/v1/models")).json())["data"]
        await session.get("/health")
        metrics = await (await session.get("/metrics")).text()
        assert (await session.post("/v1/completions", data=b"{", raise_for_status=False)).status == 400
    assert (entry["owned_by"], entry["root"], entry["max_model_len"]) == ("tokensieve", str(llama), 1024)
    assert "tokensieve_engine_waiting_sequences 0.0" in metrics
    assert "tokensieve_engine_cache_usage_ratio 0.0" in metrics
