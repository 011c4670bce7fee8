"""Finding a model's format. Whatever is chosen has read the template's own calls back, if it renders any."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from parsers.declaration import Between, Format, Section
from parsers.detection import probes
from parsers.detection.derivation import derive_answer, derive_reasoning, derive_section, end_of_turn
from parsers.detection.excerpts import MARKER, turn
from parsers.detection.probes import RESULT, Rendered, probe_template
from parsers.events import Call, Content, Damaged, Note
from parsers.formats import FORMATS
from parsers.header import HOLE, header
from parsers.session import open_session
from parsers.writing.layout import layouts, write_arguments

_FALLBACK = FORMATS["hermes"]
_BY_MODEL_TYPE = {"gpt_oss": "harmony", "deepseek_v32": "deepseek-dsml", "deepseek_v4": "deepseek-dsml"}


def detect_format(template: str) -> Format | None:
    """The format of a Jinja chat template: a declared one, else one derived from it, else None."""
    return format_of(probe_template(template, {})[1], clues=[template])


def format_of(rendered: Rendered, clues: Collection[str] = (), model_type: str | None = None) -> Format | None:
    """`clues` are the template's text and the special tokens. They settle only what the probes cannot."""
    format = None
    if probes.TEXT in turn(rendered, "call", RESULT):
        format = _from_calls(rendered)
    elif model_type in _BY_MODEL_TYPE:
        format = FORMATS[_BY_MODEL_TYPE[model_type]]
    elif probes.DESCRIPTION in rendered.get("question", ""):
        format = _from_clues("\n".join([rendered["question"], *clues]))
    elif "question" in rendered:
        format = _with_spans(_FALLBACK, rendered)
    return format and fitted(format, rendered)


def fitted(format: Format, rendered: Rendered) -> Format:
    """The format with the template's own spelling first, and with its end of turn."""
    format = next((spelled for spelled in spellings(format) if _writes(spelled, rendered)), format)
    end = end_of_turn(rendered, format.answer or derive_answer(rendered, format.reasoning))
    is_new = end not in format.ends and not (format.messages and end == format.messages.end)
    if end and is_new and format.calls and MARKER.fullmatch(end):
        return replace(format, ends=(*format.ends, end))
    return format


def _from_calls(rendered: Rendered) -> Format | None:
    formats = [_with_spans(format, rendered) for format in FORMATS.values() if format.calls]
    readers = [format for format in formats if _reads(format, rendered)]
    for format in readers:
        if format.messages or any(_writes(spelled, rendered) for spelled in spellings(format)):
            return format
    reasoning, answer = formats[0].reasoning, formats[0].answer
    end = end_of_turn(rendered, answer)
    with suppress(ValueError):
        if section := derive_section(rendered, (*reasoning, *filter(None, [answer])), end):
            related = readers and _fingerprint(section)
            base = readers[0] if related else Format("derived", reasoning=reasoning, ends=(end,) if end else ())
            derived = replace(base, calls=(section, *base.calls), answer=answer)
            if _reads(derived, rendered, repairs={"quoting"}):
                return derived
    return readers[0] if readers else None


def _with_spans(format: Format, rendered: Rendered) -> Format:
    """With whatever markers the template puts around reasoning and around an answer."""
    if format.messages or format.answer:
        return format
    if found := derive_reasoning(rendered):
        same = [span for span in format.reasoning if _stripped(span) == _stripped(found)]
        format = replace(format, reasoning=(*(same or [found]), *(s for s in format.reasoning if s not in same)))
    return replace(format, answer=derive_answer(rendered, format.reasoning))


def _stripped(span: Between) -> tuple[str, str]:
    return span.opener.strip(), span.closer.strip()


def spellings(format: Format) -> Iterator[Format]:
    for section in format.calls:
        yield replace(format, calls=(section, *(other for other in format.calls if other is not section)))


def _writes(format: Format, rendered: Rendered) -> bool:
    """Whether the template's call is, to the character, the format's first spelling."""
    written = turn(rendered, "call", RESULT)
    # A marker that the format reads in front of this spelling shows that another spelling is in use.
    others = {section.opener.strip() for section in format.calls} - {"", format.calls[0].opener.strip()}
    arguments = write_arguments(format.calls[0].call.body, probes.ARGUMENTS)
    for layout in layouts(format):
        text = (layout.opening + layout.before + arguments + layout.after).strip()
        pattern = r"\w+".join(map(re.escape, HOLE.split(text)[::2]))
        if re.search(pattern, written) and not any(opener in written for opener in others):
            return True
    return False


def _reads(format: Format, rendered: Rendered, repairs: Collection[str] = ()) -> bool:
    """Whether each probe's calls come back whole, with no text around them."""
    end = end_of_turn(rendered, format.answer)
    for probe in ("call", "two calls"):
        text = turn(rendered, probe, RESULT)
        # A turn of calls may end in a way of its own, and then we cannot tell where.
        whole_turn = end is not None and end in text and not format.messages
        text = text.partition(end)[0] if end and whole_turn else text
        expected = [(name, probes.ARGUMENTS) for name in probes.NAMES[: text.count(probes.TEXT)]]
        session, calls = open_session(format, probes.TOOLS), list[object]()
        for event in session.feed(text) + session.finalize("stop"):
            if len(calls) == len(expected) and not whole_turn:
                break
            if isinstance(event, Content) and event.text.isspace():
                continue
            if isinstance(event, Call):
                calls.append((event.name, json.loads(event.arguments)))
            elif isinstance(event, Content | Damaged) or (
                isinstance(event, Note) and event.kind not in ("stray_marker", *repairs)
            ):
                return False
        if calls != expected:
            return False
    return True


def _from_clues(evidence: str) -> Format | None:
    """The spelling with the most markers, among those whose markers are all in evidence."""

    def weight(format: Format) -> int:
        found = _fingerprint(format.calls[0])
        return len(found) if all(marker in evidence for marker in found) else 0

    best = max((spelled for format in FORMATS.values() for spelled in spellings(format)), key=weight)
    return best if weight(best) else None


def _fingerprint(section: Section) -> set[str]:
    call = section.call
    declared = (section.opener, call.opener, getattr(call.body, "opener", ""))
    return {marker for text in declared for marker in header(text).tags or [header(text).trigger]} - {""}
