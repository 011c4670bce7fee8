"""The markers of a format, sorted by what each does. They are worked out once for each format."""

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
"""The keys that models put in any envelope, whatever it declares. The values are as in `EnvelopeBody.keys`."""
_NAMESPACE = re.compile(r"<｜?\w+[:｜]")


@lru_cache(maxsize=1024)
def triggers(call: CallSyntax) -> tuple[str, ...]:
    """The texts that a call can begin with: its openers' triggers or, with no opener, its body's first bracket."""
    if call.opener:
        return tuple(delimiter(opener).trigger for opener in (call.opener, *call.variants))
    if isinstance(call.body, PythonBody):
        return ("[",) if call.body.listed else ()
    return ("{", "[") if isinstance(call.body, EnvelopeBody) else ()


class FormatMarkers:
    """Every marker of one format, in the groups that readers look for. Get one with `markers_of`."""

    def __init__(self, format: Format) -> None:
        self._sort_text_markers(format)
        self._sort_call_starts(format)
        self._sort_call_ends(format)
        strings = {text for section in format.calls for text in _call_strings(section.call)}
        delimiters = list(map(delimiter, strings))
        tags = {tag for each in delimiters for tag in each.tags}
        all_triggers = {each.trigger for each in delimiters}
        without_holes = [each for each in delimiters if each.tags and not each.has_holes]
        # A code fence is ordinary Markdown outside a call.
        whole = {each.trigger for each in without_holes if not each.trigger.startswith("`")}
        of_calls = tags | whole | self.wrapper_closers.texts
        self.call_markup = of_calls - {section.call.closer for section in format.calls if section.borrowed}
        """The markers that have no place outside a call."""
        inner = (tags | all_triggers) - self.call_closers.texts - self.wrapper_closers.texts
        self.inner_markup = marker_set(*sorted(inner))
        """The markers that come between a section's first marker and a call's closer."""
        self.texts = of_calls | self.other_markup | self.wrappers.texts | all_triggers
        """Every marker."""
        self.markup = (self.texts | strings) - {""}
        """Every marker and every declared string of a call. A token that occurs in one of them is a marker token."""

    def _sort_text_markers(self, format: Format) -> None:
        messages, answer = format.messages, format.answer
        self.reasoning_openers = {span.opener.strip() for span in format.reasoning}
        self.reasoning_closers = {span.closer.strip() for span in format.reasoning}
        self.reasoning_ends = marker_set(*self.reasoning_closers)
        self.untagged_openers = marker_set(*(_word_after_first_tag(span.opener) for span in format.reasoning))
        """The word of a reasoning opener, such as `thought`, which a model may write without the tag before it."""
        self.answer_opener = _without_framing(answer.opener) if answer else ""
        answer_markers = {self.answer_opener, answer.closer.strip()} - {""} if answer else set()
        self.turn_ends = marker_set(*format.ends)
        self.boundaries = marker_set(*sorted(answer_markers | self.turn_ends.texts))
        """The markers that stand around the answer or end the turn."""
        self._message_borders = {*format.ends, *([messages.end, messages.start] if messages else [])}
        self.other_markup = self._message_borders | self.reasoning_openers | self.reasoning_closers | answer_markers
        """Every marker that is not part of a call."""
        if messages:
            header_markers = (messages.body, messages.channel, messages.content_type, *delimiter(messages.start).tags)
            self.other_markup |= {text for text in header_markers if text}

    def _sort_call_starts(self, format: Format) -> None:
        sections = format.calls
        may_lack_wrapper = [section for section in sections if not section.required]
        unwrapped = [section.call for section in may_lack_wrapper]
        self.wrappers = marker_set(*(section.opener.strip() for section in sections))
        """The openers of sections."""
        self.closed_wrappers = {section.opener.strip() for section in sections if section.opener and section.closer}
        self.call_openers = {text for section in sections if section.call.opener for text in triggers(section.call)}
        self.names_in_opener = any(section.call.opener.rstrip().endswith("{name}") for section in sections)
        """Whether some call's opener ends with the tool's name, and no marker after it."""
        self.bare_starts = {text for call in unwrapped if not call.opener for text in triggers(call)}
        """The brackets that start a bare call, which is one with no marker before it."""
        prefixes = {found[0] for section in may_lack_wrapper if (found := _NAMESPACE.match(section.opener.strip()))}
        self.wrapper_prefixes = marker_set(*prefixes)
        """The namespaces of wrappers, such as `<minimax:`. Any tag in one may be a misspelt wrapper."""
        self.closer_prefixes = marker_set(*(f"</{prefix[1:]}" for prefix in prefixes))
        self.call_starts = marker_set(
            *self.wrappers.texts, *prefixes, *(text for call in unwrapped for text in triggers(call))
        )
        """Whatever can start a section."""
        self.wordlike_starts = {text for text in self.call_starts.texts if text.isascii() and not {*text} & {*"<[{"}}
        """The starts that ordinary prose may hold, such as `Action:`."""
        envelopes = [call.body for call in unwrapped if isinstance(call.body, EnvelopeBody)]
        self.envelope_keys = {key for body in envelopes for key in (*body.keys, *USUAL_ENVELOPE_KEYS, "function")}

    def _sort_call_ends(self, format: Format) -> None:
        closers = [section.call.closer for section in format.calls]
        # A closer may begin by closing a code fence, which is no marker.
        last_lines = [closer.strip().rpartition("\n")[2].lstrip("`") for closer in closers]
        self.wrapper_closers = marker_set(*(section.closer.strip() for section in format.calls))
        self.closer_pieces = marker_set(*(piece for closer in closers for piece in delimiter(closer).pieces))
        self.call_closers = marker_set(*set(last_lines) - set(format.ends))
        self.after_call = marker_set(
            *self.call_openers, *self.wrappers.texts, *self.wrapper_closers.texts, *self._message_borders
        )
        """The markers that can follow a call."""
        self.damage_ends = marker_set(*last_lines, *self.after_call.texts)
        """The markers at which a damaged call is taken to end."""


markers_of = lru_cache(maxsize=256)(FormatMarkers)


def _word_after_first_tag(opener: str) -> str:
    rest = opener.partition(">")[2]
    return rest if rest.endswith("\n") and rest.strip().isalpha() else ""


def _without_framing(opener: str) -> str:
    """Strip an opener's whitespace, but keep a trailing space that is all that ends its last word."""
    return opener.lstrip() if opener.rstrip()[-1:].isalnum() else opener.strip()


def _call_strings(call: CallSyntax) -> list[str]:
    strings = [call.opener, *call.variants, call.closer]
    if isinstance(call.body, TagsBody):
        strings += [call.body.opener, call.body.closer]
    if isinstance(call.body, LiteralBody):
        strings.append(call.body.quote)
    return strings
