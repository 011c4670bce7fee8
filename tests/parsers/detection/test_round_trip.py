"""Random turns, rendered by real templates and read back.

`ROUND_TRIP_TURNS=3000` tries more turns for each template, and `ROUND_TRIP_SEED=7` tries others.
"""

import json
import os
import random
from functools import cache, partial

import pytest

import parsers
from parsers.declaration import EnvelopeBody, JsonBody, LiteralBody, PythonBody, TagsBody
from parsers.delimiter import HOLE
from parsers.detection import excerpts, probes
from parsers.detection.template import TemplateRefusal
from parsers.events import Damaged
from parsers.format_markers import markers_of
from parsers.markers import marker_set
from parsers.writing.layout import write_calls
from tests.outside import SHARED, shared_text
from tests.parsers.detection.templates import detected, probed
from tests.parsers.support import decoded, events_of, parse, random_cut, tool

TURNS, SEED = int(os.environ.get("ROUND_TRIP_TURNS", 40)), os.environ.get("ROUND_TRIP_SEED", "0")
NAMES = [str(path.relative_to(SHARED)) for path in sorted(SHARED.glob("templates/**/*.jinja"))] or ["any.jinja"]
every_template = pytest.mark.parametrize("name", NAMES)

TEXT, LIST = ({"description": "A value."} | each for each in ({"type": "string"}, {"type": "array"}))
TOOLS = [
    tool("edit", ["old"], old=TEXT, new=TEXT, lines=LIST | {"items": TEXT}, count=TEXT | {"type": "integer"}),
    tool("note", ["text"], text=TEXT),
]
PLAIN = [
    *("sow the beans", "é 🦩 蜂", "007", "true", "null", '"so"', "it's", "C:\\new", "a < b && c > d", "&amp;"),
    *("\n", "\n\n", " ", "\t", "\u00a0", ",", "}", "]", ")", '{"k": [1, "v"]}', "```py\nprint('hi', x[0])\n```"),
    *("def f(a, b='c'):\n    return a", "<ul>\n  <li>one</li>\n</ul>", "<br/>", "</p>", '<a href="x">', "<!-- no -->"),
]
PROSE = "ProbeProse"
dumps = partial(json.dumps, ensure_ascii=False)


class Template:
    """Renders the assistant's turn as a model would write it: from after the role's header to before its end."""

    def __init__(self, source):
        self.source, self.format = source, detected(source)
        self.style, self.probed = probed(source)
        self.prompt = excerpts.role_header(self.probed)
        self.tail = cache(self.tail)
        self.most_calls = sum(name in excerpts.turn(self.probed, "two calls", probes.RESULT) for name in probes.NAMES)

    def turn(self, calls, **prose):
        made = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": dumps(arguments)}}
            for id, (name, arguments) in zip(probes.IDS, calls, strict=False)
        ]
        messages = [
            {"role": "user", "content": probes.PROBE_QUESTION},
            {"role": "assistant", "content": "", "tool_calls": made, **prose},
            {"role": "tool", "tool_call_id": probes.IDS[0], "name": calls[0][0], "content": probes.RESULT},
        ]
        text = self.style.render(self.source, messages, TOOLS, {})
        return excerpts.turn({**self.probed, "ours": text}, "ours", probes.RESULT)

    def render(self, calls, **prose):
        return self.turn(calls, **prose).removesuffix(self.tail(calls[0][0]))

    def tail(self, name):
        """What follows the calls: the end of the turn, or with none, the lead-in to the results."""
        plain = self.turn([(name, {"old": probes.TEXT})])
        after = plain.rpartition(probes.TEXT)[2]
        ends = [after.index(end) for end in self.format.ends if end in after]
        return (
            after[min(ends) :] if ends else (parse(self.format, [plain], TOOLS, self.prompt)["content"] or "").lstrip()
        )

    def read(self, text, rng):
        events = events_of(self.format, random_cut(text, rng), TOOLS, self.prompt)
        message = decoded(parsers.collect(events))
        assert message == decoded(parsers.collect(events_of(self.format, [text], TOOLS, self.prompt))), text
        return message, [(call["name"], call["arguments"]) for call in message["tool_calls"]], events


@cache
def load(name):
    template = Template(shared_text(name))
    if not template.format or probes.TEXT not in template.probed.get("call", ""):
        pytest.skip("this template renders no call that has a format")
    return template


def markup_of(format):
    """No turn holds a marker that ends it."""
    return markers_of(format).texts - {"", *format.ends}


def plain_value(template, rng):
    """The one template for Python calls escapes nothing, so it cannot write a backslash, and a quote is its marker."""
    is_python = isinstance(template.format.calls[0].call.body, PythonBody)
    pieces = [piece for piece in PLAIN if not (is_python and {*piece} & {*"'\\"})]
    return "".join(rng.choices(pieces, k=rng.randrange(5)))


def balanced_value(template, rng, depth=0):
    """Whole parameters or whole calls in the format's own syntax, among other text."""
    format = template.format
    body, inside = format.calls[0].call.body, (balanced_value if depth < 1 else plain_value)
    pieces = []
    for _ in range(rng.randrange(1, 3)):
        value = inside(template, rng, 1) if inside is balanced_value and rng.random() < 0.3 else "x"
        key = rng.choice(["old", "new", "other"])
        if isinstance(body, TagsBody) and rng.random() < 0.6:
            opener, closer = (text.replace("{key}", key) for text in (body.opener, body.closer))
            piece = HOLE.sub(body.string_type, opener) + value + closer
        else:
            # One marker both opens and closes these strings, so no pair of it can be told from two ends.
            has_quotes = isinstance(body, LiteralBody | PythonBody)
            piece = write_calls(format, [("edit", {"count": 1} if has_quotes else {key: value})])
        pieces += [plain_value(template, rng), rng.choice([piece, piece.strip()])]
    return "".join(pieces) + plain_value(template, rng)


def loose_value(template, rng):
    """Single markers, or any stretch of a call, among other text."""
    call = write_calls(template.format, [("edit", {rng.choice(["old", "other"]): "x", "new": "y"})])
    start, end = sorted(rng.sample(range(len(call) + 1), 2))
    markup = sorted(markup_of(template.format))
    choices = [call[start:end], call[start:], call[:end], *rng.choices(markup, k=3), "it's", "f('a')"]
    choices += [plain_value(template, rng) for _ in range(3)]
    return "".join(rng.sample(choices, rng.randrange(1, 4)))


def random_calls(template, rng, special):
    """One value comes from `special`, and now and then another."""

    def value():
        return (special if rng.random() < 0.15 else plain_value)(template, rng)

    edit = {"old": value(), "new": value(), "lines": [value(), value()], "count": rng.randrange(99)}
    edit = {key: edit[key] for key in rng.sample(list(edit), 4) if key == "old" or rng.random() < 0.5}
    edit[rng.choice(["old", "new"])] = special(template, rng)
    calls = [("edit", edit)]
    if template.most_calls > 1 and rng.random() < 0.3:
        calls.insert(rng.randrange(2), ("note", {"text": plain_value(template, rng)}))
    return calls


def renders_alike(template, calls, text):
    try:
        return bool(calls) and template.render(calls) == text
    except TemplateRefusal:
        return False


def renders_alike_but_for_closers(template, calls, text):
    """Whether the text is also these calls, from a model that forgot a closer or its framing. That is repaired."""
    body = template.format.calls[0].call.body
    if not (calls and isinstance(body, TagsBody)):
        return False
    closers = marker_set(*(body.closer.strip().replace("{key}", key) for _, arguments in calls for key in arguments))
    one, other = ("".join(closers.whole.sub("", turn).split()) for turn in (text, template.render(calls)))
    return one == other


def spans_two_calls(template, calls):
    """Whether raw values hold a closer and then open a call. Such a turn is also two calls, valid or damaged."""
    markers, body = markers_of(template.format), template.format.calls[0].call.body
    # Some templates sort the keys.
    texts = [str(order(arguments.items())) for _, arguments in calls for order in (list, sorted)]
    if isinstance(body, JsonBody | EnvelopeBody):
        return False
    if isinstance(body, PythonBody) and any("')]" in text for text in texts):
        return True
    value_closer = body.closer.strip().partition("{key}")[0] if isinstance(body, TagsBody) else ""
    closers = marker_set(value_closer, *markers.damage_ends.texts - markers.call_starts.texts).whole
    return any(markers.call_starts.whole.search(text, found.end()) for text in texts if (found := closers.search(text)))


def is_right_or_damaged(template, calls, text, read, events):
    if read == calls or (any(isinstance(event, Damaged) for event in events) and all(call in calls for call in read)):
        return True
    has_other_keys = [list(arguments) for _, arguments in read] != [list(arguments) for _, arguments in calls]
    return (
        renders_alike(template, read, text)
        or (has_other_keys and renders_alike_but_for_closers(template, read, text))
        or spans_two_calls(template, calls)
    )


@every_template
@pytest.mark.parametrize("special", [plain_value, balanced_value])
def test_values_with_no_markers_or_balanced_ones_read_back(name, special):
    template, rng = load(name), random.Random(f"{SEED} {name}")
    for _ in range(TURNS // 2):
        calls = random_calls(template, rng, special)
        text = template.render(calls)
        message, read, _ = template.read(text, rng)
        assert read == calls or (special is plain_value and renders_alike(template, read, text)), (text, calls, read)
        assert message["content"] is message["reasoning_content"] is None, text


@every_template
def test_other_values_give_the_right_call_or_damage(name):
    template, rng = load(name), random.Random(f"{SEED} {name}")
    for _ in range(TURNS):
        calls = random_calls(template, rng, loose_value)
        text = template.render(calls)
        _, read, events = template.read(text, rng)
        assert is_right_or_damaged(template, calls, text, read, events), (text, calls, read)


def quoting_prose(template, rng):
    markup = markup_of(template.format)
    marker = rng.choice(sorted(text for text in markup if "`" not in text and "\n" not in text))
    call = write_calls(template.format, [("note", {"text": "x"})]).strip()
    quotations = [
        f"Write `{marker}` there.",
        f"Like this:\n\n````\n{rng.choice([marker, call])}\n````",
        "It said:\n\n> " + rng.choice([marker, call]).replace("\n", "\n> "),
    ]
    return "\n\n".join([*rng.sample(quotations, rng.randrange(1, 3)), "Now to work."])


@every_template
@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_prose_that_quotes_markup_stays_prose(name, field):
    template, rng = load(name), random.Random(f"{SEED} {name}")
    calls = [("edit", {"old": "a"})]
    try:
        plain = template.render(calls, **{field: PROSE})
    except TemplateRefusal:
        plain = ""
    if PROSE not in plain or "edit" not in plain:
        pytest.skip("this template shows no such text beside a call")
    model, read, _ = template.read(plain, rng)
    assert read == calls, plain
    for _ in range(TURNS // 4):
        prose = quoting_prose(template, rng)
        # The text is put in by hand, since templates cut it at any `</think>` that it quotes.
        text = plain.replace(PROSE, prose)
        texts = {key: model[key] and model[key].replace(PROSE, prose) for key in ("content", "reasoning_content")}
        assert template.read(text, rng)[0] == model | texts, text
