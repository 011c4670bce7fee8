"""Deriving the spelling of calls from rendered probes, for a template that matches no declaration.

Each call's body is replaced by one character. Whatever is left around and between those characters is the markup.
"""

import re
from dataclasses import replace

from parsers.declaration import Between, CallBody, CallSyntax, EnvelopeBody, JsonBody, LiteralBody, PythonBody, Section
from parsers.detection.derived_tags import derive_tags
from parsers.detection.excerpts import common_prefix, common_suffix, role_header, turn, without_spans
from parsers.detection.probes import IDS, NAMES, NUMBER, RESULT, TEXT, TEXT_KEY, RenderedProbes
from parsers.markers import TAG

_BODY = "\0"
_JSON_ARGUMENTS = re.compile(
    rf"""\{{\s*["']{TEXT_KEY}["'].*?{NUMBER}\s*\}}|"\{{(?:\s|\\n)*\\"{TEXT_KEY}.*?{NUMBER}(?:\s|\\n)*\}}\"""", re.DOTALL
)
"""Matches the probe's arguments as an object, or as a string that holds one."""
_PYTHON_CALL = re.compile(rf"\{{name\}}\(\s*{TEXT_KEY}\s*=.*?{NUMBER}\s*\)", re.DOTALL)
_LITERAL_ARGUMENTS = re.compile(rf"\{{\s*{TEXT_KEY}:\s*(\S+?){TEXT}\1.*?{NUMBER}\s*\}}", re.DOTALL)
_OPEN_ENVELOPE = re.compile(r"""\{\s*"(?:[^{}]|\{(?:name|id|index)\}|"function":\s*\{)*$""")
_WRAPPED = re.compile(
    rf"(?P<opening><(?P<tag>[\w:]+)>\s*)(?P<opener><[^<>]*\{{name\}}.*){_BODY}(?P<closer>.*?>)(?P<closing>\s*</(?P=tag)>)",
    re.DOTALL,
)


def derive_section(rendered: RenderedProbes, spans: tuple[Between, ...], end: str | None) -> Section | None:
    """`spans` are the markers of reasoning and of an answer, to skip. `end` is the marker that ends a turn."""
    probe = "two calls" if NAMES[1] in turn(rendered, "two calls", RESULT) else "call"
    text = _with_holes(without_spans(turn(rendered, probe, RESULT), spans))
    if not (found := _find_body(text, rendered)):
        return None
    body, markup = found
    lead, *gaps, trail = markup.split(_BODY)
    lead = lead.lstrip()
    between_calls = gaps[0] if gaps else None
    trail = _cut_at_end_of_turn(trail, lead, end, role_header(rendered))
    opening, closing = re.search(r"\[\s*$", lead), re.match(r"\s*\]", trail)
    if isinstance(body, EnvelopeBody | PythonBody) and opening and closing:
        if isinstance(body, EnvelopeBody):
            body = replace(body, array=Between(opening[0], closing[0]))
        return Section(CallSyntax(lead[: opening.start()], body, trail[closing.end() :]), separator=between_calls)
    if isinstance(body, PythonBody):
        body = PythonBody(listed=False)
    if between_calls is None:
        return Section(CallSyntax(lead, body, trail), separator=None)
    opener = common_suffix(lead, between_calls).lstrip()
    closer = common_prefix(between_calls.removesuffix(opener), trail).rstrip()
    separator = between_calls.removesuffix(opener).removeprefix(closer)
    section = Section(
        CallSyntax(opener, body, closer), lead.removesuffix(opener), trail.removeprefix(closer), separator
    )
    return section if section.opener else _with_own_wrapper(section)


def _with_own_wrapper(section: Section) -> Section:
    """Treat an outer tag around each single call as a wrapper, so that a model may leave it out."""
    call = section.call
    if not (parts := _WRAPPED.fullmatch(call.opener + _BODY + call.closer)):
        return section
    separator = f"{parts['closing']}{section.separator}{parts['opening']}"
    return Section(
        CallSyntax(parts["opener"], call.body, parts["closer"]), parts["opening"], parts["closing"], separator
    )


def _with_holes(text: str) -> str:
    """Put holes in place of the probe's names, ids and indexes."""
    for name, id in zip(NAMES, IDS, strict=True):
        text = text.replace(name, "{name}").replace(id, "{id}")
    return re.sub(r"(?<![A-Za-z0-9])[012](?![A-Za-z0-9])", "{index}", text)


def _find_body(text: str, rendered: RenderedProbes) -> tuple[CallBody, str] | None:
    """The kind of body, and the text with `_BODY` in place of each call's body."""
    if _PYTHON_CALL.search(text):
        return PythonBody(), _PYTHON_CALL.sub(_BODY, text)
    if literal := _LITERAL_ARGUMENTS.search(text):
        return LiteralBody(literal[1]), _LITERAL_ARGUMENTS.sub(_BODY, text)
    if _JSON_ARGUMENTS.search(text):
        return _find_envelope(_JSON_ARGUMENTS.sub(_BODY, text))
    tags = derive_tags(text, rendered)
    return tags and (tags[0], text.replace(tags[1], _BODY))


def _find_envelope(text: str) -> tuple[CallBody, str] | None:
    lead, rest = text.split(_BODY, 1)
    if not (before := _OPEN_ENVELOPE.search(lead)):
        return JsonBody(), text
    depth = len(re.findall(r'\{\s*"', before[0]))
    after = re.match(rf"(?:(?:[^{{}}]|\{{\w+\}})*\}}){{{depth}}}", rest)
    return after and (EnvelopeBody(before[0], after[0]), text.replace(before[0] + _BODY + after[0], _BODY))


def _cut_at_end_of_turn(trail: str, lead: str, end: str | None, header: str) -> str:
    if end and end in trail:
        return trail.partition(end)[0].rstrip()
    # This turn ends in some other way. It is over by the next role's header, and closes no more than it opened.
    for tag in TAG.findall(header):
        trail = trail.partition(tag)[0]
    kept = list(TAG.finditer(trail))[: len(re.findall(r"<|\[[A-Z]", lead))]
    return trail[: kept[-1].end()] if kept else TAG.split(trail)[0].rstrip()
