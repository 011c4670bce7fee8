"""The rule for mentions, in every format, and beside a Markdown parser that is not ours."""

import cProfile
import os
import random

import pytest
import regex
from markdown_it import MarkdownIt

import parsers
from parsers.events import Call, Content, Damaged, Reasoning
from parsers.format_markers import markers_of
from parsers.reading.markdown import is_quotation_mark
from parsers.writing.layout import (
    prompt_after_reasoning,
    prompt_in_answer,
    prompt_in_reasoning,
    reasoning_span,
    write_calls,
)
from tests.parsers.support import FORMATS, cuts, events_of, every_format, parse, tool

TOOLS = [tool("wipe", ["path"], path="string")]
SEEDS = int(os.environ.get("SEEDS", 3000))

QUOTING = [
    "See:\n\n```\n@\n```\n\nNot run.",
    "See:\n~~~xml\n@\n~~~",
    "1. See:\n\n   ````\n   ```\n   @\n   ```\n   ````\n2. No.",
    "See:\n\n    @\n\nNot run.",
    "See:\n\n> @",
    "See:\n\n> - so @\n\nNot run.",
    "Write `@` there.",
    "Write `` a ` and @ `` there.",
    "Write <code>@</code> there.",
    "| a | b |\n|---|---|\n| x | @ |",
    "| a | b |\n|@|x|",
    "a | b\n--- | ---\nx | @",
    *(f"So {opening}do @ now{closing}." for opening, closing in ('""', "“”", "„“", "””", "«»", "»«", "「」", "‘’")),
    'It says "@',
    "Write '@' there.",
]
"""`@` stands for a marker or a whole call."""
AMBIGUOUS = [
    "The @ tag comes first.",
    "模型用@标签来标记调用。",
    "يكتب النموذج @ هنا",
    "โมเดลใช้@เพื่อเรียก",
    "One—@—two.",
    "Use **@** here.",
    "It (@) is a tag.",
    "- @: a tag\n- and more",
]
PLAIN = [
    "```python\nif row.startswith('```'):\n    pass\n```",
    "The block lacks its closing ```.",
    "It's a 5\" nail, isn’t it?",
    'Split on `"` first.',
    'She said "wait\nand see."',
    "> A quotation.\n",
    "| a | b |\n|---|---|\n| 1 | 2 |\n",
    "A stray ` tick.\n",
    "I will read 'a.txt'",
    "The range is [0, 5).",
    "- An item\n  - and another",
]


def call_in(format):
    written = write_calls(format, [("wipe", {"path": "build"})]).strip("\n")
    return format.messages.start + written if format.messages else written


def marker_texts(format):
    """A stop token ends the turn before any parser sees it."""
    return sorted(markers_of(format).texts - {"", *format.ends})


def read_answer(format, text, finish="stop"):
    """The events of an answer, which must not depend on where it is cut."""
    setting = TOOLS, prompt_in_answer(format), finish
    events = events_of(format, [text], *setting)
    for pieces in cuts(text, most=3):
        assert parse(format, pieces, *setting) == parsers.collect(events), pieces
    return events


def placed(context, text):
    """Every line of the text gets the indent or the `>` of its first, as a model would write it."""
    lead = regex.match(r"[ >]*", context.partition("@")[0].rpartition("\n")[2])[0]
    return context.replace("@", text.replace("\n", "\n" + lead))


def assert_only_text(format, text):
    events = read_answer(format, text)
    assert {type(event) for event in events} == {Content} and parsers.collect(events)["content"] == text, text


@every_format
def test_a_marker_that_is_quoted_or_has_text_on_both_sides_is_text(format):
    for context in (*QUOTING, *AMBIGUOUS):
        # A marker that frames the answer is real where the turn stops after it.
        for marker in marker_texts(format):
            assert_only_text(format, placed(context, marker) + ("" if context[-1] != "@" else " here"))


@every_format
def test_a_quoted_call_is_text(format):
    for context in QUOTING:
        assert_only_text(format, placed(context, call_in(format)))


@every_format
def test_a_call_after_plain_text_is_run(format):
    for text in PLAIN:
        message = parsers.collect(read_answer(format, f"{text}\n{call_in(format)}"))
        assert (message["content"], len(message["tool_calls"])) == (text.strip(), 1), text


@pytest.mark.parametrize("format", [each for each in FORMATS if not each.messages], ids=lambda format: format.name)
def test_a_call_after_plain_text_stands_whatever_follows(format):
    for text in PLAIN:
        for rest, finish in (("\nDone.", "stop"), ("\n" + call_in(format)[:-9], "length")):
            events = read_answer(format, f"{text}\n{call_in(format)}{rest}", finish)
            assert [type(event) for event in events].count(Call) >= 1, text


@pytest.mark.parametrize("format", [each for each in FORMATS if not each.messages], ids=lambda format: format.name)
def test_code_that_is_unclosed_or_the_whole_answer_holds_a_call_if_the_turn_ends_there(format):
    call = call_in(format)
    for text in (f"So:\n```\n{call}", f"So:\n\n    {call}", f"```xml\n{call}\n```", f"\n`{call}`\n"):
        assert [type(event) for event in read_answer(format, text)].count(Call) == 1, text
        assert not parsers.collect(read_answer(format, text, "length"))["tool_calls"], text
        assert_only_text(format, text + "\nNot run.")
    assert parsers.collect(read_answer(format, f"```xml\n{call}\n```"))["content"] is None


@pytest.mark.parametrize("format", [each for each in FORMATS if each.reasoning], ids=lambda format: format.name)
def test_a_quoted_closer_acts_only_if_it_is_the_last(format):
    closer, call = reasoning_span(format).closer.strip(), call_in(format)
    for context in (*QUOTING, "After @ I would call.", "Use **@** here."):
        thought = f"{placed(context, closer)}\n\n{call}\nBut no."
        message = parse(
            format, list(f"{thought}{prompt_after_reasoning(format)}Fine."), TOOLS, prompt_in_reasoning(format)
        )
        assert message == {"content": "Fine.", "reasoning_content": thought, "tool_calls": []}, context
    for thought in ("```\nls\n", "It is ", "Use `ls", 'A "quote', "> So"):
        message = parse(
            format, list(f"{thought}{closer} Ok (`ls`).\n{call}\nDone."), TOOLS, prompt_in_reasoning(format)
        )
        assert (message["reasoning_content"], len(message["tool_calls"])) == (thought.strip(), 1), thought


@pytest.mark.parametrize(
    "text",
    ['It is 27".', 'a 27"-wide one, 5\'10".', 'ארה"ב.', "the ‘90s", 'In "C:\\dir\\" now.', "|x| is 3.", "In 'a.txt' "],
)
def test_a_mark_that_opens_no_quotation_hides_no_call_on_its_line(text):
    format = parsers.FORMATS["deepseek-v31"]
    message = parsers.collect(read_answer(format, text + call_in(format)))
    assert (message["content"], len(message["tool_calls"])) == (text.strip(), 1)
    session = parsers.open_session(format, TOOLS, "<think>")
    assert Content("Hi") in session.feed(f"{text}</think>Hi")


def test_a_mention_holds_back_no_more_than_its_own_word():
    for mention in ("Use `<tool_call>` tags", "Use <tool_call> tags", "用<tool_call>标签"):
        events = parsers.open_session("hermes", TOOLS).feed(f"{mention} for that")
        assert parsers.collect(events)["content"] == f"{mention} for that"


def test_spelled_markers_of_reasoning_are_text():
    text, vocabulary = "So:\n<think>\na\n</think>\nok", parsers.Vocabulary({1: "<think>", 2: "</think>"})
    assert parsers.collect(events_of("hermes", list(text), TOOLS, vocabulary=vocabulary))["content"] == text


@every_format
def test_a_spelled_opener_is_never_damage(format):
    for opener in sorted(markers_of(format).call_starts.texts - markers_of(format).bare_starts):
        text, vocabulary = f"It is:\n{opener}\nand so on.", parsers.Vocabulary({1: opener})
        events = events_of(format, list(text), TOOLS, prompt_in_answer(format), vocabulary=vocabulary)
        assert {type(event) for event in events} == {Content} and parsers.collect(events)["content"] == text


@every_format
@pytest.mark.parametrize("thought", ["Fine.", "```\nls\n```", "> A quotation.\n", "A ` tick.\n", "- a\n"])
def test_an_ordinary_turn_is_not_held(format, thought):
    """Only whitespace waits, since it may turn out to frame a marker."""
    span = reasoning_span(format)
    session = parsers.open_session(format, TOOLS, prompt_in_reasoning(format) if span else prompt_in_answer(format))
    answer = ["Here", ":\n\n", "```", "py", "\n", "x", " = ", '"', "1", "\n```\n", ">", " so", "\n\n", "|", " `a", "`"]
    if span:
        session.feed(thought + span.closer + (format.messages.answer + format.messages.body if format.messages else ""))
        session.feed(format.answer.opener if format.answer else "")
    said = ""
    for count, piece in enumerate(answer, 1):
        said += "".join(event.text for event in session.feed(piece) if isinstance(event, Content))
        assert said == "".join(answer[:count]).rstrip()


def test_the_marks_are_unicodes():
    characters = [chr(code) for code in range(0x10000)]
    theirs = set(regex.findall(r"\p{Quotation_Mark}", "".join(characters)))
    assert {character for character in characters if is_quotation_mark(character)} == theirs - {"'", "\uff07"}


LEADS = [
    "",
    "",
    "",
    " ",
    "  ",
    "   ",
    "    ",
    "      ",
    "\t",
    "> ",
    ">",
    "> > ",
    "- ",
    "-   ",
    "1. ",
    "2) ",
    "  - ",
    "> - ",
]
WORDS = ["a", "b c", "`", "``", "`x`", "\\`", "a\\", "*"]
LINES = ["", "", "", "```", "```py", "````", "~~~", "~~~~ x", "``` `", "---", "===", "# a", "-", "a | b\n--- | ---"]
MORE_CAREFUL = regex.compile(r"(?s)```.*wipe.*\n *```|(?:[-*]|\d[.)])\s.*(?:```|~~~).*wipe")
"""We let a fence close a span, and do not trust a line that cuts off a list's fence."""
INDENTED_IN_A_CONTAINER = regex.compile(r"(?m)^\s*(?:> >|[-*] |\d[.)] ).*\n(?:.+\n)*?(?: {4}|\t)\s*[-*#`~]")
"""markdown-it-py may start a block at such a line, where CommonMark's paragraph goes on."""


def random_line(rng):
    words = " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))
    text = rng.choice([words, rng.choice(LINES)])
    return text if "|" in text else rng.choice(LEADS) + text


def is_code_or_quotation(document, word):
    inside = 0
    for token in MarkdownIt("commonmark", {"html": False}).enable("table").parse(document):
        inside += token.nesting * (token.tag in ("blockquote", "table"))
        if word in token.content + token.info:
            spans = [child.content for child in token.children or () if child.type == "code_inline"]
            return bool(inside) or token.type != "inline" or word in "".join(spans)
    return True  # A row's cells past the header's last are not shown at all.


def test_code_and_quotations_are_what_commonmark_says():
    call = '<tool_call>{"name": "wipe", "arguments": {"path": "build"}}</tool_call>'
    runs = 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        before, after = ([random_line(rng) for _ in range(rng.randint(0, most))] for most in (5, 2))
        words = [" ".join(rng.choices(WORDS, k=rng.randint(0, 2))) for _ in range(2)]
        line = f"{rng.choice(LEADS)}{words[0]} {call} {words[1]}"
        document = "\n".join(["Start.", *before, line, *after, "", "End."])
        if INDENTED_IN_A_CONTAINER.search(document):
            continue
        events = events_of("hermes", rng.choice([[document], list(document)]), TOOLS)
        is_run = any(isinstance(event, Call) for event in events)
        is_quoted = is_code_or_quotation(document, "wipe")
        assert not (is_run and is_quoted), repr(document)
        assert is_run or is_quoted or MORE_CAREFUL.search(document), repr(document)
        assert is_run or parsers.collect(events)["content"] == document
        assert not any(isinstance(event, Damaged | Reasoning) for event in events)
        runs += is_run
    assert SEEDS / 5 < runs < SEEDS * 4 / 5


@every_format
def test_no_mix_of_markup_and_markdown_depends_on_cuts(format):
    signs = [
        "\n",
        "\n",
        "\n\n",
        " ",
        "    ",
        "a",
        "标",
        "`",
        "```",
        "> ",
        "- ",
        "|",
        '"',
        "'",
        "«",
        "<code>",
        "\\",
        "{",
        ",",
    ]
    call, bare = call_in(format), '{"name": "wipe", "arguments": {}}'
    for seed in range(SEEDS // 15):
        rng = random.Random(seed)
        markup = [
            call,
            call,
            bare,
            call[: rng.randrange(len(call))],
            *rng.choices(sorted(markers_of(format).texts), k=4),
        ]
        text = "".join(rng.choice(markup if rng.random() < 0.3 else signs) for _ in range(rng.randint(1, 12)))
        setting = (
            TOOLS,
            rng.choice([prompt_in_answer(format), prompt_in_reasoning(format)]),
            rng.choice(["stop", "length"]),
        )
        cut = rng.randrange(len(text) + 1)
        whole = parse(format, [text], *setting)
        assert parse(format, list(text), *setting) == parse(format, [text[:cut], text[cut:]], *setting) == whole, (
            text,
            setting[1:],
        )


@pytest.mark.parametrize(
    "piece",
    [
        "a </think> ",
        "` <tool_call> ",
        "> ",
        "\n- <think>",
        '"`</think>`',
        "`` ` <tool_call>{\n",
        "<code></think>",
        "\n|a",
    ],
)
@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_work_is_linear(piece, prompt):
    def steps(count):
        with cProfile.Profile() as profile:
            events_of("hermes", [piece] * count + ["<tool_call> x"], TOOLS, prompt)
        return sum(entry.callcount for entry in profile.getstats())

    assert steps(1600) < 6 * steps(400)
