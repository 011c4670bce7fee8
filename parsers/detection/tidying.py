"""Removing from rendered probes what a template writes but its model does not."""

import re

from parsers.declaration import PythonBody
from parsers.detection.excerpts import after_question
from parsers.detection.probes import ARGUMENTS, NUMBER, NUMBER_KEY, PROBE_ANSWER, TEXT, TEXT_KEY, RenderedProbes
from parsers.writing.layout import write_arguments

_LOOSE_KEYWORDS = re.compile(rf"""(?<=\(){TEXT_KEY}=["']?{TEXT}["']?,? ?{NUMBER_KEY}=["']?{NUMBER}["']?(?=\))""")
_QUOTED_NUMBER = re.compile(rf"({NUMBER_KEY}:\s*)(<[^<>\s]+>){NUMBER}\2")


def with_tidy_values(rendered: RenderedProbes) -> RenderedProbes:
    """Quote only the strings of a call. Some templates quote all values or none, but their models do not."""
    keywords = write_arguments(PythonBody(), ARGUMENTS)
    return {
        probe: _QUOTED_NUMBER.sub(rf"\g<1>{NUMBER}", _LOOSE_KEYWORDS.sub(keywords, text))
        for probe, text in rendered.items()
    }


def without_empty_messages(rendered: RenderedProbes) -> RenderedProbes:
    """Remove the empty answer that some templates put before calls, where an answer is a message of its own."""
    header, answer = after_question(rendered, "question"), after_question(rendered, "answer").partition(PROBE_ANSWER)[0]
    if not (
        header.strip() and answer.startswith(header) and after_question(rendered, "call").startswith(answer + header)
    ):
        return rendered
    return {probe: text.replace(answer + header, header) for probe, text in rendered.items()}
