"""Reading a format off rendered probes, for a template that matches no declaration. Detection checks the result."""

import re
from dataclasses import replace

from parsers.declaration import Between, Body, Call, EnvelopeBody, JsonBody, LiteralBody, PythonBody, Section, TagsBody
from parsers.detection import probes
from parsers.detection.excerpts import MARKER, after_question, common_prefix, common_suffix, role_header, turn
from parsers.detection.probes import ANSWER, FOLLOW_UP, NUMBER_KEY, RESULT, TEXT, TEXT_KEY, THOUGHT, Rendered

_NUMBER = str(probes.NUMBER)
_JSON_ARGUMENTS = re.compile(rf"""\{{\s*["']{TEXT_KEY}["'].*?{_NUMBER}\s*\}}""", re.DOTALL)
_PYTHON_CALL = re.compile(rf"\{{name\}}\(\s*{TEXT_KEY}\s*=.*?{_NUMBER}\s*\)", re.DOTALL)
_LITERAL_ARGUMENTS = re.compile(rf"\{{\s*{TEXT_KEY}:\s*(\S+?){TEXT}\1.*?{_NUMBER}\s*\}}", re.DOTALL)
_PARAMETERS = re.compile(rf"{TEXT_KEY}(.*?){TEXT}(.*?){NUMBER_KEY}(.*?){_NUMBER}", re.DOTALL)
_OPEN_ENVELOPE = re.compile(r"""\{\s*"(?:[^{}]|\{(?:name|id|index)\}|"function":\s*\{)*$""")
_CALL = "\0"


def derive_reasoning(rendered: Rendered) -> Between | None:
    for probe, sequel in (("last thought", ANSWER), ("thought and answer", ANSWER), ("thought", RESULT)):
        opener, found, rest = turn(rendered, probe, sequel).partition(THOUGHT)
        # Where every turn opens reasoning, the opener looks like part of the role's header.
        stated, opener = opener.strip(), opener.lstrip() or "".join(MARKER.findall(role_header(rendered))[-1:])
        closer = rest[: match.end()] if (match := MARKER.search(rest)) else rest
        paired = _alike(opener, closer) or (stated and sequel in rendered.get(probe, "") and sequel == ANSWER)
        if found and opener and closer.strip() and paired and probes.NAMES[0] not in closer:
            return Between(opener, closer)
    opened = re.fullmatch(r"\s*<([\w:-]+)>\s*(</\1>\s*)?", turn(rendered, "question", RESULT))
    return Between(f"<{opened[1]}>", f"</{opened[1]}>") if opened else None


def derive_answer(rendered: Rendered, reasoning: tuple[Between, ...]) -> Between | None:
    opener, _, rest = turn(rendered, "answer", FOLLOW_UP).partition(ANSWER)
    opener, closer = _without(opener, reasoning).strip(), MARKER.search(rest)
    return Between(opener, closer[0]) if opener and closer and _alike(opener, closer[0]) else None


def end_of_turn(rendered: Rendered, answer: Between | None) -> str | None:
    rest = after_question(rendered, "answer").partition(ANSWER)[2].partition(FOLLOW_UP)[0]
    rest = rest.removeprefix(answer.closer if answer else "").strip()
    match = MARKER.match(rest)
    return match[0] if match else rest.partition("\n")[0] or None


def derive_section(rendered: Rendered, spans: tuple[Between, ...], end: str | None) -> Section | None:
    """Each call's core is replaced by one character. What is around and between the cores is the markup."""
    probe = "two calls" if probes.NAMES[1] in turn(rendered, "two calls", RESULT) else "call"
    text = _with_holes(_without(turn(rendered, probe, RESULT), spans))
    body, text = _find_body(text, rendered)
    if body is None:
        return None
    lead, *joints, trail = text.split(_CALL)
    lead, trail = lead.lstrip(), _before_the_end(trail, lead, end)
    joint = joints[0] if joints else None
    array = re.search(r"\[\s*$", lead), re.match(r"\s*\]", trail)
    if isinstance(body, EnvelopeBody | PythonBody) and array[0] and array[1]:
        if isinstance(body, EnvelopeBody):
            body = replace(body, array=Between(array[0][0], array[1][0]))
        return Section(Call(lead[: array[0].start()], body, trail[array[1].end() :]), separator=joint)
    if isinstance(body, PythonBody):
        body = PythonBody(listed=False)
    if joint is None:
        return Section(Call(lead, body, trail), separator=None)
    opener = common_suffix(lead, joint).lstrip()
    closer = common_prefix(joint.removesuffix(opener), trail).rstrip()
    separator = joint.removesuffix(opener).removeprefix(closer)
    return Section(Call(opener, body, closer), lead.removesuffix(opener), trail.removeprefix(closer), separator)


def _find_body(text: str, rendered: Rendered) -> tuple[Body | None, str]:
    if _PYTHON_CALL.search(text):
        return PythonBody(), _PYTHON_CALL.sub(_CALL, text)
    if literal := _LITERAL_ARGUMENTS.search(text):
        return LiteralBody(literal[1]), _LITERAL_ARGUMENTS.sub(_CALL, text)
    if _JSON_ARGUMENTS.search(text):
        text = _JSON_ARGUMENTS.sub(_CALL, text)
        lead, rest = text.split(_CALL, 1)
        if not (before := _OPEN_ENVELOPE.search(lead)):
            return JsonBody(), text
        depth = len(re.findall(r'\{\s*"', before[0]))
        after = re.match(rf"(?:(?:[^{{}}]|\{{\w+\}})*\}}){{{depth}}}", rest)
        if not after:
            return None, text
        return EnvelopeBody(before[0], after[0]), text.replace(before[0] + _CALL + after[0], _CALL)
    return _find_tags(text, rendered)


def _find_tags(text: str, rendered: Rendered) -> tuple[Body | None, str]:
    if not (found := _PARAMETERS.search(text)):
        return None, text
    for_text, between, for_number = found.groups()
    lead = common_suffix(text[: found.start()], between)
    lead = lead[opening.start() if (opening := re.search(r"[<\[«⟦]", lead)) else 0 :].lstrip()
    json_values = for_text == for_number + '"' and between.startswith('"')
    if json_values:
        for_text, between = for_number, between[1:]
    closer = between.removesuffix(lead).replace(TEXT_KEY, "{key}")
    last_closer = common_prefix(closer.replace("{key}", NUMBER_KEY), text[found.end() :])
    body = TagsBody(f"{lead}{{key}}{for_text}", closer)
    if for_text != for_number:
        head, tail = common_prefix(for_text, for_number), common_suffix(for_text, for_number)
        string, other = (middle.removeprefix(head).removesuffix(tail) for middle in (for_text, for_number))
        other_type = None if other in ("number", "integer") else other
        body = TagsBody(f"{lead}{{key}}{head}{{type}}{tail}", closer, string_type=string, other_type=other_type)
    marked = _PARAMETERS.search(turn(rendered, "markup", RESULT).replace(probes.MARKUP, TEXT))
    if "None" in turn(rendered, "null", RESULT):
        body = replace(body, null="None")
    if json_values:
        body = replace(body, json_values=True)
    elif marked and marked[1] != for_text:
        body = replace(body, quote=Between(marked[1].removeprefix(for_text), marked[2].removesuffix(between)))
    return body, text.replace(lead + found[0] + last_closer, _CALL)


def _with_holes(text: str) -> str:
    for name, id in zip(probes.NAMES, probes.IDS, strict=True):
        text = text.replace(name, "{name}").replace(id, "{id}")
    return re.sub(r"(?<![A-Za-z0-9])[012](?![A-Za-z0-9])", "{index}", text)


def _before_the_end(trail: str, lead: str, end: str | None) -> str:
    if end and end in trail:
        return trail.partition(end)[0].rstrip()
    # This turn ends in some other way, so keep as many markers as were opened.
    kept = list(MARKER.finditer(trail))[: len(re.findall(r"<|\[[A-Z]", lead))]
    return trail[: kept[-1].end()] if kept else MARKER.split(trail)[0].rstrip()


def _without(text: str, spans: tuple[Between, ...]) -> str:
    """Drop the empty reasoning or answer that some templates start every turn with."""
    for marker in (marker.strip() for span in spans for marker in (span.opener, span.closer)):
        text = text.lstrip().removeprefix(marker) if text.lstrip().startswith(marker) else text
    return text


def _alike(opener: str, closer: str) -> bool:
    one, other = (re.sub(r"start|begin|end|of|[\W_]", "", marker.lower()) for marker in (opener, closer))
    return bool(one and other) and (one in other or other in one)
