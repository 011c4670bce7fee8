"""What holds for every format and any text, tried on seeded random turns."""

import random
from dataclasses import replace

import parsers
from parsers.events import Arguments, Call, CallOpened, Content, Damaged, Reasoning
from parsers.format_markers import markers_of
from parsers.writing.layout import answer_span, reasoning_span, write_calls
from tests.parsers.support import decoded, events_of, every_format, parse, random_cut, tool

TOOLS = [
    tool("save", ["body"], body="string", size="integer", tags={"type": "array", "items": {"type": "string"}}),
    tool("save_all", ratio="number", dry="boolean", extra="object"),
]
WORDS = ["sow", "the", "beans", "3", "a < b", "x[0]", "é", "🦩", "true", '"so"', "it's", "C:\\new", "{}", "\n", "&amp;"]


def words(rng):
    return " ".join(["So", *rng.choices(WORDS, k=rng.randrange(6)), "ok"])


def random_call(rng):
    if rng.random() < 0.6:
        return "save", {"body": words(rng), "size": rng.randrange(-5, 10**20), "tags": [words(rng)] * rng.randrange(3)}
    return "save_all", rng.choice([{}, {"dry": False, "extra": {"deep": [1, None, {"k": words(rng)}]}, "ratio": 0.25}])


def random_turn(format, rng):
    """A well-formed turn, and the message that it stands for."""
    span, answer = reasoning_span(format), answer_span(format)
    reasoning = words(rng) if span and rng.random() < 0.5 else None
    content = words(rng) if rng.random() < 0.5 else None
    count = rng.randrange(2 if format.calls[0].separator is None else 4)
    calls = [random_call(rng) for _ in range(count)]
    text = span.opener + reasoning + span.closer if reasoning else ""
    if content:
        text += answer.opener + content + answer.closer + (span.closer if format.messages and calls else "")
    text += write_calls(format, calls) if calls else ""
    expected = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return text, {"content": content, "reasoning_content": reasoning, "tool_calls": expected}


def mangled(format, rng):
    text, markup = random_turn(format, rng)[0], sorted(markers_of(format).texts)
    for _ in range(rng.randrange(1, 5)):
        at = rng.randrange(len(text) + 1)
        sign = rng.choice([*"{}[]\"'\\` \n<,", "\n```\n", "\n~~~\n"])
        junk = rng.choice(["", rng.choice(markup), rng.choice(markup), sign, text[at // 2 : at]])
        text = text[:at] + junk + text[at + rng.choice([0, 0, 1, 9, 40]) :]
    return text


@every_format
def test_a_written_turn_reads_back(format):
    rng = random.Random(1)
    for _ in range(100):
        text, expected = random_turn(format, rng)
        assert decoded(parse(format, random_cut(text, rng), TOOLS)) == expected, text


@every_format
def test_no_text_raises_and_no_cut_matters(format):
    rng = random.Random(2)
    for _ in range(200):
        text, finish, tools = mangled(format, rng), rng.choice(["stop", "length"]), rng.choice([TOOLS, TOOLS, None, []])
        whole = parse(format, [text], tools, finish=finish)
        assert parse(format, text, tools, finish=finish) == whole, text
        assert parse(format, random_cut(text, rng), tools, finish=finish) == whole, text
        assert all(isinstance(call["arguments"], dict) for call in decoded(whole)["tool_calls"]), text


@every_format
def test_a_prefix_cut_by_the_limit_gives_only_complete_calls_and_no_markup(format):
    rng, markup = random.Random(3), markers_of(format).texts - {"", "```"}
    for _ in range(4):
        text, expected = random_turn(format, rng)
        for end in range(len(text)):
            result = decoded(parse(format, [text[:end]], TOOLS, finish="length"))
            assert result["tool_calls"] == expected["tool_calls"][: len(result["tool_calls"])], text[:end]
            prose = f"{result['content']} {result['reasoning_content']}"
            assert not any(marker in prose for marker in markup), text[:end]


@every_format
def test_a_call_with_no_wrapper_leaves_no_markup_wherever_it_is_cut_after_its_opener(format):
    for section in () if format.messages else format.calls:
        if section.call.opener and not section.required:
            unwrapped = replace(format, calls=(replace(section, opener="", closer=""),))
            text = write_calls(unwrapped, [("save", {"body": "beans"})]).strip()
            opener = max((each for each in markers_of(format).call_openers if text.startswith(each)), key=len)
            for end in range(len(opener), len(text)):
                result = decoded(parse(format, [f"Hi\n{text[:end]}"], TOOLS, finish="length"))
                assert result["content"].strip() == "Hi", text[:end]


@every_format
def test_live_arguments_add_up_to_the_held_call(format):
    rng = random.Random(4)
    for number in range(200):
        text = mangled(format, rng) if number % 2 else random_turn(format, rng)[0]
        events, streamed = events_of(format, random_cut(text, rng), TOOLS, is_live=lambda name: True), None
        for event in events:
            if isinstance(event, CallOpened):
                assert streamed is None, text
                streamed = ""
            elif isinstance(event, Arguments):
                streamed += event.text
            elif isinstance(event, Call | Damaged):
                assert isinstance(event, Damaged) or streamed in (None, event.arguments), text
                streamed = None
            elif isinstance(event, Content | Reasoning):
                assert event.text and streamed is None, text
        if number % 2 == 0:
            assert parsers.collect(events) == parse(format, [text], TOOLS), text


@every_format
def test_work_is_linear_in_unfinished_calls(format):
    """Counts the characters read again, since a clock would be flaky."""
    call, span = write_calls(format, [("save", {"body": "x" * 20})]), reasoning_span(format)
    for lead in ("", span.opener) if span else ("",):
        for unit in (
            call[: call.index("xxx") + 3],
            call[:-3],
            call[: len(call) // 3],
            "{" * 9,
            '["',
            *sorted(markers_of(format).texts),
        ):
            session = parsers.open_session(format, TOOLS)
            text = lead + unit * (100 if len(unit) > 20 else 800)
            session.feed(text)
            session.finalize("stop")
            assert session._tape._reread <= 2 * len(text) + 4096, unit
