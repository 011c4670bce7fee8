"""The markers of a format, sorted by what each does. Worked out once for a format."""

import re
from functools import lru_cache

from parsers.declaration import CallSyntax, EnvelopeBody, Format, LiteralBody, PythonBody, TagsBody
from parsers.delimiter import delimiter
from parsers.markers import marker_set

USUAL_ENVELOPE_KEYS = {
    "arguments": None,
    "parameters": None,
    "args": None,
    "id": "label",
    "type": "label",
    "index": "label",
}
"""What models put in any envelope, whatever its declaration says."""
_NAMESPACE = re.compile(r"<｜?\w+[:｜]")


@lru_cache(maxsize=1024)
def triggers(call: CallSyntax) -> tuple[str, ...]:
    """What a call begins with: its opener or, where it has none, its body's first bracket."""
    if call.opener:
        return tuple(delimiter(opener).trigger for opener in (call.opener, *call.variants))
    if isinstance(call.body, PythonBody):
        return ("[",) if call.body.listed else ()
    return ("{", "[") if isinstance(call.body, EnvelopeBody) else ()


class FormatMarkers:
    def __init__(self, format: Format) -> None:
        self._sort_spans(format)
        self._sort_call_starts(format)
        self._sort_call_ends(format)
        strings = {text for section in format.calls for text in _call_strings(section.call)}
        declared = list(map(delimiter, strings))
        tags = {tag for each in declared for tag in each.tags}
        whole = {each.trigger for each in declared if each.tags and not each.has_holes and each.trigger[0] != "`"}
        of_calls = tags | whole | self.wrapper_closers.texts
        self.call_markup = of_calls - {section.call.closer for section in format.calls if section.borrowed}
        """What has no place outside a call."""
        inner = {*tags, *(each.trigger for each in declared)} - self.call_closers.texts - self.wrapper_closers.texts
        self.inner_markup = marker_set(*sorted(inner))
        """What comes between a run's first marker and a call's end."""
        self.texts = of_calls | self.other_markup | self.wrappers.texts | {each.trigger for each in declared}
        """Every marker."""
        self.markup = (self.texts | strings) - {""}
        """A token of the vocabulary that occurs in one of these is a marker's own."""

    def _sort_spans(self, format: Format) -> None:
        messages, answer = format.messages, format.answer
        self.reasoning_openers = {span.opener.strip() for span in format.reasoning}
        self.reasoning_closers = {span.closer.strip() for span in format.reasoning}
        self.reasoning_ends = marker_set(*self.reasoning_closers)
        self.untagged_openers = marker_set(*(_word_after_first_tag(span.opener) for span in format.reasoning))
        """An opener's word, such as `thought`, which a model may write without the tag before it."""
        self.answer_opener = _without_framing(answer.opener) if answer else ""
        self.answer_markers = {self.answer_opener, answer.closer.strip()} - {""} if answer else set()
        self.turn_ends = marker_set(*format.ends)
        self.boundaries = self.answer_markers | self.turn_ends.texts
        """What stands around the answer or after the turn."""
        self._borders = {*format.ends, *([messages.end, messages.start] if messages else [])}
        self.other_markup = self._borders | self.reasoning_openers | self.reasoning_closers | self.answer_markers
        if messages:
            header_markers = (messages.body, messages.channel, messages.content_type, *delimiter(messages.start).tags)
            self.other_markup |= {text for text in header_markers if text}

    def _sort_call_starts(self, format: Format) -> None:
        sections = format.calls
        unwrapped = [section.call for section in sections if not section.required]
        envelopes = [call.body for call in unwrapped if isinstance(call.body, EnvelopeBody)]
        self.wrappers = marker_set(*(section.opener.strip() for section in sections))
        self.names_in_opener = any(each.call.opener.rstrip().endswith("{name}") for each in sections)
        self.closed_wrappers = {section.opener.strip() for section in sections if section.opener and section.closer}
        self.call_openers = {text for section in sections if section.call.opener for text in triggers(section.call)}
        self.bare_starts = {text for call in unwrapped if not call.opener for text in triggers(call)}
        prefixes = {
            prefix[0] for each in sections if not each.required and (prefix := _NAMESPACE.match(each.opener.strip()))
        }
        self.wrapper_prefixes, self.closer_prefixes = (
            marker_set(*prefixes),
            marker_set(*(f"</{prefix[1:]}" for prefix in prefixes)),
        )
        """Any tag in the format's own namespace may be a misspelt wrapper."""
        self.call_starts = marker_set(
            *self.wrappers.texts, *prefixes, *(text for call in unwrapped for text in triggers(call))
        )
        self.wordlike_starts = {text for text in self.call_starts.texts if text.isascii() and not {*text} & {*"<[{"}}
        """Starts that prose may well hold, such as `Action:`."""
        self.envelope_keys = {key for body in envelopes for key in (*body.keys, *USUAL_ENVELOPE_KEYS, "function")}

    def _sort_call_ends(self, format: Format) -> None:
        closers = [section.call.closer for section in format.calls]
        last_lines = [closer.strip().rpartition("\n")[2].lstrip("`") for closer in closers]
        self.wrapper_closers = marker_set(*(section.closer.strip() for section in format.calls))
        self.closer_pieces = marker_set(*(piece for closer in closers for piece in delimiter(closer).pieces))
        self.call_closers = marker_set(*set(last_lines) - set(format.ends))
        self.after_call = marker_set(
            *self.call_openers, *self.wrappers.texts, *self.wrapper_closers.texts, *self._borders
        )
        """What can follow a call."""
        self.damage_ends = marker_set(*last_lines, *self.after_call.texts)


markers_of = lru_cache(maxsize=256)(FormatMarkers)


def _word_after_first_tag(opener: str) -> str:
    rest = opener.partition(">")[2]
    return rest if rest.endswith("\n") and rest.strip().isalpha() else ""


def _without_framing(opener: str) -> str:
    """Without its framing, except where that is all that ends its last word."""
    return opener.lstrip() if opener.rstrip()[-1:].isalnum() else opener.strip()


def _call_strings(call: CallSyntax) -> list[str]:
    strings = [call.opener, *call.variants, call.closer]
    if isinstance(call.body, TagsBody):
        strings += [call.body.opener, call.body.closer]
    if isinstance(call.body, LiteralBody):
        strings.append(call.body.quote)
    return strings
