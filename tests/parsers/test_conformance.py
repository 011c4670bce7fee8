"""canitoolcall, the public conformance suite, judged by its own checks."""

from functools import cache

import pytest
from canitoolcall.checks import run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status, worst_status
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import parsers
from tests.parsers.support import cuts, parse

FAMILIES = load_families()
FIXTURES = load_fixtures()
FORMAT_BY_VARIANT = {
    "deepseek-v32": "deepseek-dsml",
    "deepseek-v4": "deepseek-dsml",
    "deepseek-v41": "deepseek-dsml",
    "llama3-json": "llama-json",
    "llama4-pythonic": "pythonic",
    "kimi-k3-xtml": "kimi-k3",
}
FORMAT_BY_FAMILY = {"gpt-oss": "harmony", "qwen3-hermes": "hermes", "qwen3-xml": "qwen-xml", "kimi": "kimi-k2"}
NEEDS_IDS = "kimi/k3-control-marker-text-in-value"


def setting(fixture):
    model = FAMILIES[fixture.family].reference_for(fixture.reference_model)
    by_family = model.variant if fixture.family == "deepseek" else FORMAT_BY_FAMILY.get(fixture.family, fixture.family)
    prompt = model.default_generation_prompt if fixture.generation_prompt is None else fixture.generation_prompt
    return FORMAT_BY_VARIANT.get(model.variant, by_family), prompt, "length" if "truncated" in fixture.tags else "stop"


def judge(fixture, message):
    calls = tuple(ParsedToolCall(call["name"], call["arguments"]) for call in message["tool_calls"])
    result = ParseResult(content=message["content"], reasoning_content=message["reasoning_content"], tool_calls=calls)
    rows = run_checks(fixture, FAMILIES[fixture.family], Observation(nonstream=result, streams={}))
    return worst_status(row.status for row in rows), [row.detail for row in rows if row.detail]


@cache
def read_whole(number):
    fixture = FIXTURES[number]
    format, prompt, finish = setting(fixture)
    return parse(format, [fixture.raw_output], fixture.tools, prompt, finish)


@pytest.mark.parametrize(
    "number", [n for n, f in enumerate(FIXTURES) if f.id != NEEDS_IDS], ids=lambda n: FIXTURES[n].id
)
def test_fixture_passes_whole_and_at_every_split(number):
    fixture = FIXTURES[number]
    status, details = judge(fixture, read_whole(number))
    assert status in (Status.PASS, Status.SOFT_PASS), details
    format, prompt, finish = setting(fixture)
    for pieces in cuts(fixture.raw_output, most=len(fixture.raw_output) + 1):
        assert parse(format, pieces, fixture.tools, prompt, finish) == read_whole(number), pieces


def test_nearly_all_pass_strictly():
    strict = sum(judge(fixture, read_whole(number))[0] is Status.PASS for number, fixture in enumerate(FIXTURES))
    print(f"{strict} of {len(FIXTURES)} pass strictly")
    assert len(FIXTURES) == 469
    assert strict >= 0.95 * len(FIXTURES)


def test_a_marker_spelled_in_ordinary_tokens_is_data():
    fixture = next(fixture for fixture in FIXTURES if fixture.id == NEEDS_IDS)
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    controls = ["<|open|>", "<|close|>", "<|sep|>"]
    tokenizer.add_special_tokens(controls)
    before, value, after = fixture.raw_output.partition(fixture.expected.tool_calls[0].arguments["content"])
    ids = tokenizer.encode(before).ids + [tokenizer.encode(c).ids[0] for c in value] + tokenizer.encode(after).ids

    format, prompt, finish = setting(fixture)
    vocabulary = parsers.Vocabulary({tokenizer.token_to_id(text): text for text in controls})
    session = parsers.open_session(format, fixture.tools, prompt, vocabulary=vocabulary)
    events = [e for id in ids for e in session.feed_token(id, tokenizer.decode([id], skip_special_tokens=False)).events]
    assert judge(fixture, parsers.collect(events + session.finalize(finish)))[0] is Status.PASS
