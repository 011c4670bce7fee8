"""Trying a declaration out: sample turns are written and read back, and its grammars are built."""

import json
from dataclasses import replace
from typing import Any

from parsers.declaration import Format
from parsers.events import collect
from parsers.loading.tables import FormatError
from parsers.session import open_session
from parsers.writing.call_prefix import force_call
from parsers.writing.grammar import GrammarSpec, build_grammar
from parsers.writing.layout import WrittenCall, answer_span, reasoning_span, write_calls
from parsers.writing.schemas import grammar_error

_THOUGHT, _ANSWER = "Is it cold?", "It is mild."
_CALLS: list[WrittenCall] = [("weather", {"city": "Oslo", "days": 3}), ("clock", {"zone": "CET"})]
_SCHEMAS: dict[str, dict[str, Any]] = {
    "weather": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "clock": {"type": "object", "properties": {"zone": {"type": "string"}}},
}
_TOOLS = [{"name": name, "parameters": schema} for name, schema in _SCHEMAS.items()]


def check_samples(format: Format) -> None:
    """Raise `FormatError` if a sample fails. The declaration must have passed `check_rules`."""
    answer = answer_span(format)
    said = answer.opener + _ANSWER + answer.closer
    answer_key = "answer" if format.answer else ""
    _read_back(format, "messages" if format.messages else answer_key, said, content=_ANSWER)
    spans = {"messages": reasoning_span(format)} if format.messages else {}
    for key, span in (spans | {f"reasoning[{at}]": span for at, span in enumerate(format.reasoning)}).items():
        assert span
        _read_back(
            format, key, span.opener + _THOUGHT + span.closer + said, content=_ANSWER, reasoning_content=_THOUGHT
        )
    for at, section in enumerate(format.calls):
        key, spelled = f"calls[{at}]", replace(format, calls=(section,))
        _check_calls(format, spelled, key, 1)
        if at == 0 and section.separator is not None:
            _check_calls(format, spelled, key, 2)
        _check_grammars(spelled, key)


def _check_calls(format: Format, spelled: Format, key: str, count: int) -> None:
    expected = [{"name": name, "arguments": arguments} for name, arguments in _CALLS[:count]]
    _read_back(format, key, write_calls(spelled, _CALLS[:count]), tool_calls=expected)


def _read_back(format: Format, key: str, text: str, **expected: object) -> None:
    session = open_session(format, _TOOLS)
    message = collect(session.feed(text) + session.finalize("stop"))
    message["tool_calls"] = [call | {"arguments": json.loads(call["arguments"])} for call in message["tool_calls"]]
    if (found := {part: value for part, value in message.items() if value}) != expected:
        sample, reading = (json.dumps(each, ensure_ascii=False) for each in (text, found))
        raise FormatError(key, f"the sample {sample} does not read back. It is read as {reading}")


def _check_grammars(format: Format, key: str) -> None:
    force_call(format, _SCHEMAS, _CALLS[:1], with_schema=False, with_grammar=True)
    for spec in (GrammarSpec(_SCHEMAS), GrammarSpec(_SCHEMAS, prose=True), GrammarSpec(prose=True)):
        if error := grammar_error(build_grammar(format, spec, {})):
            raise FormatError(key, f"no grammar can be built for it: {error.splitlines()[0]}")
