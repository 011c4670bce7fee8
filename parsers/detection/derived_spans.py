"""Deriving from rendered probes what a template puts around reasoning and an answer, and how it ends a turn."""

import re

from parsers.declaration import Between
from parsers.detection.excerpts import after_question, begun_opener, common_prefix, role_header, turn, without_spans
from parsers.detection.probes import (
    FOLLOW_UP,
    NAMES,
    NUMBER,
    PROBE_ANSWER,
    PROBE_THOUGHT,
    PROBE_VARIABLES,
    RESULT,
    TEXT,
    RenderedProbes,
)
from parsers.markers import TAG

_UPPERCASE_TAG = re.compile(r"\s*\[[A-Z_ ]+\]\s*")
_LEFT_OPEN = re.compile(r"\s*<(\w[\w:|-]*)>\s*(</\1>\s*)?")
_LABEL = re.compile(r"\w[\w ]*[:：]")


def derive_reasoning(rendered: RenderedProbes) -> tuple[Between, ...]:
    """The usual markers of reasoning, and then any others that a switch or an effort brings out."""
    spans, usual = list(_usual_reasoning(rendered)), after_question(rendered, "question")
    for ending in (after_question(rendered, probe) for probe in PROBE_VARIABLES):
        opened = _LEFT_OPEN.fullmatch(ending.removeprefix(common_prefix(ending, usual)))
        if opened and all(span.opener.strip() != f"<{opened[1]}>" for span in spans):
            spans.append(Between(f"<{opened[1]}>", f"</{opened[1]}>"))
    return tuple(spans)


def derive_label(rendered: RenderedProbes, reasoning: tuple[Between, ...]) -> str:
    """The word and colon that the template puts before every answer, if it does."""
    opener, found, _ = turn(rendered, "answer", FOLLOW_UP).partition(PROBE_ANSWER)
    label = without_spans(opener, reasoning).strip()
    return label if found and _LABEL.fullmatch(label) else ""


def derive_answer(rendered: RenderedProbes, reasoning: tuple[Between, ...]) -> Between | None:
    opener, found, rest = turn(rendered, "answer", FOLLOW_UP).partition(PROBE_ANSWER)
    opener, closer = without_spans(opener, reasoning).lstrip(), TAG.search(rest)
    if not (found and opener):
        return None
    if closer and _are_a_pair(opener, closer[0]):
        return Between(opener.strip(), closer[0])
    begun = begun_opener(rendered)
    is_markup = TAG.fullmatch(opener.strip()) or (begun and opener.startswith(begun))
    if not is_markup or any(opener.strip() in span.opener + span.closer for span in reasoning):
        return None
    # A header that says "this is the answer" is closed by the next message, if a turn has several.
    header = role_header(rendered).strip()
    return Between(opener, header if any(span.closer == header for span in reasoning) else "")


def end_of_turn(rendered: RenderedProbes, answer: Between | None) -> str | None:
    rest = after_question(rendered, "answer").partition(PROBE_ANSWER)[2].partition(FOLLOW_UP)[0]
    rest = rest.removeprefix(answer.closer if answer else "").strip()
    if not (match := TAG.match(rest)):
        return rest.partition("\n")[0] or None
    # A tag that also comes between a call's arguments ends nothing alone. It begins a longer marker.
    between_arguments = turn(rendered, "call", str(NUMBER)).partition(TEXT)[2]
    follower = TAG.search(rest, match.end()) if match[0] in between_arguments else None
    return rest[: (follower or match).end()]


def _usual_reasoning(rendered: RenderedProbes) -> tuple[Between, ...]:
    for probe, follower in (("last thought", PROBE_ANSWER), ("thought and answer", PROBE_ANSWER), ("thought", RESULT)):
        if spans := _around_thought(rendered, probe, follower):
            return spans
    opened = _LEFT_OPEN.fullmatch(turn(rendered, "question", RESULT))
    return (Between(f"<{opened[1]}>", f"</{opened[1]}>"),) if opened else ()


def _around_thought(rendered: RenderedProbes, probe: str, follower: str) -> tuple[Between, ...]:
    """The markers around this probe's reasoning. `follower` is the probe's next word after it."""
    opener, found, rest = turn(rendered, probe, follower).partition(PROBE_THOUGHT)
    if not found:
        return ()
    header, is_stated = role_header(rendered), bool(opener.strip())
    prompted = turn(rendered, "question", RESULT).lstrip()
    if not is_stated and prompted and _UPPERCASE_TAG.fullmatch(rest):
        return (Between(prompted, rest),)
    # Where every turn opens reasoning, the opener looks like part of the role's header.
    opener = opener.lstrip() or "".join(TAG.findall(header)[-1:])
    closer = rest[: match.end()] if (match := TAG.search(rest)) else rest
    is_paired = _are_a_pair(opener, closer) or (
        is_stated and follower == PROBE_ANSWER and PROBE_ANSWER in rendered[probe]
    )
    if not (opener and closer.strip() and is_paired) or NAMES[0] in closer:
        return ()
    # Where reasoning is a message of its own, the next message's header is part of what closes it.
    is_a_message = header.strip() not in ("", closer.strip()) and rest.lstrip().startswith(header.strip())
    return (Between(opener, header.strip()), Between(opener, closer)) if is_a_message else (Between(opener, closer),)


def _are_a_pair(opener: str, closer: str) -> bool:
    """Whether two markers share their word, as `<|START_X|>` and `<|END_X|>` do."""
    one, other = (re.sub(r"start|begin|end|of|[\W_]", "", marker.lower()) for marker in (opener, closer))
    return bool(one and other) and (one in other or other in one)
