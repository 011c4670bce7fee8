"""Detection and derivation: render a turn through a template, and read the same calls back."""

import json

import pytest
from llguidance import LLMatcher

import parsers
from parsers.detection import excerpts, probes
from parsers.detection.derived_spans import end_of_turn
from parsers.detection.detect import detect_from_probes
from parsers.detection.readback import reads_an_answer
from parsers.detection.template import render_template
from parsers.events import Content
from parsers.formats import find_format
from parsers.writing.grammar import GrammarSpec, build_grammar
from parsers.writing.layout import write_calls
from tests.outside import SHARED, shared_text
from tests.parsers.detection.templates import (
    ARGS,
    ENVELOPE,
    INVENTED,
    KEYWORDS,
    VALUE,
    detected,
    invented,
    parameters,
    probed,
)
from tests.parsers.support import cuts, decoded, events_of, parse, parse_every_way, tool
from tests.parsers.writing.speller import check_walks, speller

DECLARED = {
    "GLM": "glm",
    "LFM2": "pythonic",
    "MiniMax": "minimax",
    "istral": "mistral",
    "Nemotron": "qwen-xml",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5": "qwen-xml",
    "qwen36": "qwen-xml",
    "R1-Distill": "deepseek-v3",
    "V3.1": "deepseek-v31",
    "V3.2": "deepseek-dsml",
    "gemma-4": "gemma4",
    "Llama-3.3": "llama-json",
    "Kimi": "kimi-k2",
    "gpt-oss": "harmony",
    "onyx": "onyx",
    "Apertus": "derived",
    "Cohere": "derived",
    "minicpm5": "derived",
    "phi4_mini": "derived",
}
REAL = [path.name for path in sorted(SHARED.glob("templates/*.jinja"))] or ["any.jinja"]
TOOLS = [
    tool(
        "write_file", ["body"], body="string", code="string", dry="boolean", lines="array", meta="object", size="number"
    ),
    tool("ping"),
]
TOOLS[0]["function"]["parameters"]["properties"]["lines"]["items"] = {"type": "string"}
for schema in TOOLS[0]["function"]["parameters"]["properties"].values():
    schema["description"] = "A value."
ARGUMENTS = {
    "body": '  if a < b & "c":\n\tgo(é, 🦩)  # it\'s {fine} [1]\n',
    "code": "007",
    "dry": False,
    "lines": ["x", "y z"],
    "meta": {"deep": {"k": [1, True]}},
    "size": -2.5,
}
CALLS = [{"name": "write_file", "arguments": ARGUMENTS}, {"name": "ping", "arguments": {}}]


def assistant_turn(source, calls, format):
    """What the template writes for these calls, up to the end of the last one."""
    style, rendered = probed(source)
    calls = calls if probes.NAMES[1] in excerpts.turn(rendered, "two calls", probes.RESULT) else calls[:1]
    made = [
        {
            "id": id,
            "type": "function",
            "function": {**call, "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
        }
        for id, call in zip(probes.IDS, calls, strict=False)
    ]
    messages = [
        {"role": "user", "content": probes.PROBE_QUESTION},
        {"role": "assistant", "content": "", "tool_calls": made},
        {"role": "tool", "tool_call_id": probes.IDS[0], "name": "write_file", "content": probes.RESULT},
    ]
    text = render_template(source, [style.apply(message) for message in messages], TOOLS, {})
    text = excerpts.turn({**rendered, "ours": text}, "ours", probes.RESULT)
    text = text[: min((text.index(end) for end in format.ends if end in text), default=len(text))]
    return text.removesuffix("["), calls


def check_round_trip(source, format):
    text, calls = assistant_turn(source, CALLS, format)
    for pieces in cuts(text, most=20):
        assert decoded(parse(format, pieces, TOOLS)) == {
            "content": None,
            "reasoning_content": None,
            "tool_calls": calls,
        }


def renders_a_call(source):
    return probes.TEXT in probed(source)[1].get("call", "")


@pytest.mark.parametrize("name", REAL)
def test_a_real_template_is_detected_and_reads_back(name):
    source = shared_text(f"templates/{name}")
    format = detected(source)
    assert (format and format.name) == next((found for part, found in DECLARED.items() if part in name), "hermes")
    if renders_a_call(source):
        check_round_trip(source, format)


@pytest.mark.parametrize("name", REAL)
def test_the_grammar_accepts_what_a_real_template_renders(name):
    source = shared_text(f"templates/{name}")
    if not renders_a_call(source):
        pytest.skip("this template renders no call")
    format = detected(source)
    calls = [{"name": "write_file", "arguments": {"body": "a b", "dry": True, "size": 2}}, CALLS[1]]
    text, _ = assistant_turn(source, calls, format)
    for marker in (marker.strip() for span in format.reasoning for marker in (span.opener, span.closer)):
        text = text.replace(marker, "")
    spec = GrammarSpec({each["function"]["name"]: each["function"]["parameters"] for each in TOOLS})
    assert speller(format, True).accepts(spec, text.rstrip() if format.messages else text.strip()), text


@pytest.mark.parametrize(
    ("name", "family"),
    [("Kimi-K3", "kimi-k3"), ("vllm-llama4_json", "llama-json"), ("vllm-deepseekv31", "deepseek-v31")],
)
def test_long_markers_and_uneven_indentation_hide_no_real_family(name, family):
    source = shared_text(f"templates/more/{name}.jinja")
    format = detected(source)
    assert format.name == family
    prompt = render_template(source, probes.PROBES["question"], TOOLS, {"thinking": False})
    assert parse(format, ["Four."], TOOLS, prompt)["content"] == "Four."
    written = write_calls(find_format(family), [("ping", {})])
    before = format.answer.closer if format.answer else ""
    expected = {"content": None, "reasoning_content": None, "tool_calls": CALLS[1:]}
    assert decoded(parse_every_way(format, before + written, TOOLS, prompt)) == expected


@pytest.mark.parametrize("source", INVENTED.values(), ids=INVENTED)
def test_a_format_that_nobody_declared_is_derived(source):
    format = detected(source)
    assert format.name == "derived"
    check_round_trip(source, format)
    assert parsers.load_format(json.loads(json.dumps(parsers.dump_format(format)))) == format
    check_walks(format, True, count=8)
    assert parse(format, "Plain [words] and <b>tags</b>.", TOOLS)["content"] == "Plain [words] and <b>tags</b>."


@pytest.mark.parametrize(("opener", "closer"), [("<seed:think>", "</seed:think>"), ("◁think▷", "◁/think▷")])
def test_reasoning_markers_are_derived_too(opener, closer):
    call = f'<tool_call>\n{{"name": "{{{{ f.name }}}}", "arguments": {ARGS}}}\n</tool_call>'
    format = parsers.detect_format(
        invented(call, between="\n", thought=f"{opener}{{{{ m.reasoning_content }}}}{closer}")
    )
    assert format.name == "hermes"
    stored = parsers.load_format(parsers.dump_format(format))
    assert parse(stored, f"{opener}Hm{closer}Yes", TOOLS) == {
        "content": "Yes",
        "reasoning_content": "Hm",
        "tool_calls": [],
    }


@pytest.mark.parametrize("between", ["", "\n"])
def test_parameters_with_no_closer_are_derived(between):
    parameter = f"<|key|>{{{{ k }}}}<|value|>{VALUE}{{% if not loop.last %}}{{{{ {between!r} }}}}{{% endif %}}"
    source = invented("<|do|>{{ f.name }}" + parameters(parameter) + "<|did|>")
    format = detected(source)
    check_round_trip(source, format)
    spec = GrammarSpec({"note": {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["b"]}})
    for markers_are_tokens in (True, False):
        assert speller(format, markers_are_tokens).accepts(spec, write_calls(format, [("note", {"a": "x", "b": "y"})]))


def in_messages(thought, answer, call, end, prompt):
    """A template in which reasoning, the answer and each call have a header of their own."""
    thought, answer = thought.replace("…", "{{ m.reasoning_content }}"), answer.replace("…", "{{ m.content }}")
    return (
        "{{ tools | tojson }}{% for m in messages %}"
        "{% if m.role != 'assistant' %}<|{{ m.role }}|>{{ m.content }}<|over|>{% else %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{% if m.content %}}{answer}{{% endif %}}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        f"{end}{{% endif %}}{{% endfor %}}{prompt}"
    )


IN_MESSAGES = {
    "the prompt ends in the sign for a recipient": (
        in_messages("", "@@all\n…", f"@@{{{{ f.name }}}}\n{ARGS}", "<|over|>", "@@"),
        "all\nYes@@ping\n{}",
        "ping\n{}",
        None,
    ),
    "the role comes again": (
        in_messages(
            "<|by|>bot<|mull|>…<|over|>",
            "<|by|>bot<|say|>…<|over|>",
            "{{ '<|by|>bot' if loop.first }}<|do|>{{ f.name }}<|with|>" + ARGS + "<|did|>{{ '<|over|>' if loop.last }}",
            "",
            "<|by|>bot",
        ),
        "<|mull|>Hm<|over|><|by|>bot<|say|>Yes<|over|><|by|>bot<|do|>ping<|with|>{}<|did|>",
        "<|do|>ping<|with|>{}<|did|>",
        "Hm",
    ),
    "the name is in the header and in the body": (
        in_messages(
            "<|bot|><|mull|>…<|over|>",
            "<|bot|><|say|>…<|over|>",
            f"<|bot|>{{{{ f.name }}}}<|do|>{ENVELOPE}<|over|>",
            "<|done|>",
            "<|bot|>",
        ),
        '<|mull|>Hm<|over|><|bot|><|say|>Yes<|over|><|bot|>ping<|do|>{"name": "ping", "arguments": {}}<|over|>',
        'ping<|do|>{"name": "ping", "arguments": {}}<|over|><|done|>',
        "Hm",
    ),
}


@pytest.mark.parametrize(("source", "full", "call_alone", "reasoning"), IN_MESSAGES.values(), ids=IN_MESSAGES)
def test_a_turn_of_several_messages_is_derived(source, full, call_alone, reasoning):
    format, prompt = detected(source), render_template(source, probes.PROBES["question"], TOOLS, {})
    expected = {"content": "Yes", "reasoning_content": reasoning, "tool_calls": CALLS[1:]}
    assert decoded(parse_every_way(format, full, TOOLS, prompt)) == expected
    expected |= {"content": None, "reasoning_content": None}
    assert decoded(parse_every_way(format, call_alone, TOOLS, prompt)) == expected


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (invented(f"<tool_call>{ENVELOPE}</tool_call>"), "hermes"),
        (invented("{{ f.name }}(" + KEYWORDS.replace(" | tojson", "") + ")", "[", "]", ", "), "pythonic"),
    ],
    ids=["no framing", "no quotes"],
)
def test_a_loose_spelling_keeps_its_family(source, name):
    assert detected(source).name == name


@pytest.mark.parametrize(
    "source", [invented("{{ f.name }} {{ f.arguments.values() | join(' ') }}"), "{% broken", "{{ 1/0 }}"]
)
def test_no_format_is_guessed(source):
    assert detected(source) is None


@pytest.mark.parametrize("call", [ENVELOPE, f"<act>{ENVELOPE}</act>"], ids=["bare", "marked"])
def test_a_role_header_is_no_opener_however_it_is_indented(call):
    tidy = invented(call)
    uneven = tidy.replace("<|{{ m.role }}|>", "{{ '  ' if m.tool_calls }}<|{{ m.role }}|>")
    assert parsers.detect_format(uneven) == parsers.detect_format(tidy) is not None


def test_a_format_that_takes_a_plain_answer_for_a_call_is_not_derived():
    source = invented(f"<act>{{{{ f.name }}}} {ARGS}</act>")
    assert detected(source).name == "derived"
    answers_alike = source.replace(
        "{{ m.content }}", "{{ '\\n<act>' if m.role == 'assistant' and m.content }}{{ m.content }}"
    )
    rendered = probes.probe_template(answers_alike, {})[1]
    assert not reads_an_answer(detected(source), rendered)


def test_an_end_of_turn_may_begin_as_a_closer_in_a_call_does():
    call = (
        "<|in|>use {{ f.name }}<|.|>"
        + parameters(f"<|in|>arg {{{{ k }}}}<|.|>{VALUE}<|out|>arg<|.|>")
        + "<|out|>use<|.|>"
    )
    rendered = probes.probe_template(invented(call).replace("<|done|>", "<|out|>turn<|.|>"), {})[1]
    assert end_of_turn(rendered, None) == "<|out|>turn<|.|>"


def test_special_tokens_settle_what_probes_cannot():
    rendered = probes.probe_template(invented(""), {})[1]
    assert detect_from_probes(rendered) is None
    assert detect_from_probes(rendered, ["<|tool_call_start|>", "<|tool_call_end|>"]).name == "pythonic"
    assert detect_from_probes({}, model_type="gpt_oss").name == "harmony"


def test_a_lost_private_import_is_not_taken_for_a_bad_template(monkeypatch):
    monkeypatch.delattr("transformers.utils.chat_template_utils._compile_jinja_template")
    with pytest.raises(ImportError):
        parsers.detect_format(INVENTED["other keys"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{{ tools | tojson }}", "{% for t in tools %}{{ t.name + t.description }}{% endfor %}"),
        ("{% if tools %}<|system|>{{ tools | tojson }}", "{% if true %}<|system|>{{ functions + datetime }}"),
        ("{{ m.content }}", "{{ m.reasoning_content[:0] if m.role == 'assistant' }}{{ m.content }}"),
    ],
    ids=["flat tools", "tools as text", "reasoning in every turn"],
)
def test_a_template_is_given_what_it_insists_on(old, new):
    source = INVENTED["other keys"]
    assert parsers.detect_format(source.replace(old, new)) == detected(source)


def test_a_label_before_every_answer_is_dropped_only_there():
    labelled = "{{ 'Bot: ' if m.role == 'assistant' and m.content }}{{ m.content }}"
    format = parsers.detect_format(INVENTED["other keys"].replace("{{ m.content }}", labelled))
    assert parse_every_way(format, "Bot: A play.\nBot: Hello.", TOOLS)["content"] == "A play.\nBot: Hello."


def test_a_grammar_does_not_repeat_the_sign_that_the_prompt_ends_in():
    format = parsers.detect_format(IN_MESSAGES["the prompt ends in the sign for a recipient"][0])
    vocabulary, spec = speller(format, False), GrammarSpec({"ping": {"type": "object"}})
    for text, is_allowed in (("ping\n{}@@ping\n{}", True), ("@@ping\n{}", False)):
        matcher = LLMatcher(vocabulary.guidance, build_grammar(format, spec, {}, begun="@@"), log_level=0)
        assert matcher.consume_tokens(vocabulary.tokenizer.encode(text).ids) == is_allowed


@pytest.mark.parametrize(
    "text", ["import functools\nfunctools.partial(f)", "functools is a module.", "See functools[1].", "functools"]
)
def test_a_marker_that_is_a_word_stays_a_word(text):
    format = parsers.detect_format(shared_text("templates/more/vllm-phi4_mini.jinja"))
    events = events_of(format, [text], TOOLS)
    assert parsers.collect(events)["content"] == text
    assert {type(event) for event in events} == {Content}


def test_reasoning_between_two_phrases_is_known_by_the_templates_words():
    source = "{# Here is my thought process: #}" + INVENTED["other keys"]
    text = "Here is my thought process:\nHm.\nHere is my response:\nFour."
    message = parse_every_way(detected(source), text, TOOLS)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Four.")
