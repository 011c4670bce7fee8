"""The markers of a format, sorted by what each does. Worked out once for a format."""

from functools import lru_cache

from parsers.declaration import Call, EnvelopeBody, Format, LiteralBody, PythonBody, TagsBody
from parsers.header import header
from parsers.markers import markers

USUAL_KEYS = {"arguments": None, "parameters": None, "args": None, "id": "label", "type": "label", "index": "label"}
"""What models put in any envelope, whatever its declaration says."""


def triggers(call: Call) -> tuple[str, ...]:
    """What a call begins with: its opener or, where it has none, its body's first bracket."""
    if call.opener:
        return tuple(header(opener).trigger for opener in (call.opener, *call.variants))
    if isinstance(call.body, PythonBody):
        return ("[",) if call.body.listed else ()
    return ("{", "[") if isinstance(call.body, EnvelopeBody) else ()


class Lexicon:
    def __init__(self, format: Format) -> None:
        sections, messages = format.calls, format.messages
        self.wrappers = markers(*(section.opener.strip() for section in sections))
        self.wrapper_closers = markers(*(section.closer.strip() for section in sections))
        unwrapped = [section.call for section in sections if not section.required]
        self.call_starts = markers(*self.wrappers.texts, *(text for call in unwrapped for text in triggers(call)))
        self.bare_starts = {text for call in unwrapped if not call.opener for text in triggers(call)}
        envelopes = [call.body for call in unwrapped if isinstance(call.body, EnvelopeBody)]
        self.envelope_keys = {key for body in envelopes for key in (*body.keys, *USUAL_KEYS, "function")}
        self.reasoning_openers = {span.opener.strip() for span in format.reasoning}
        self.reasoning_closers = {span.closer.strip() for span in format.reasoning}
        self.answer_opener = format.answer.opener.strip() if format.answer else ""
        self.turn_ends = markers(*format.ends)

        self.closed_wrappers = {section.opener.strip() for section in sections if section.opener and section.closer}
        self.call_openers = {text for section in sections if section.call.opener for text in triggers(section.call)}
        borders = [*format.ends, *([messages.end, messages.start] if messages else [])]
        self.sequels = markers(*self.call_openers, *self.wrappers.texts, *self.wrapper_closers.texts, *borders)
        """What can follow a call."""
        closers = [header(section.call.closer) for section in sections]
        self.closer_pieces = markers(*(piece for closer in closers for piece in closer.pieces))
        last_lines = [section.call.closer.strip().rpartition("\n")[2].lstrip("`") for section in sections]
        self.call_closers = markers(*set(last_lines) - set(format.ends))
        self.damage_ends = markers(*last_lines, *self.sequels.texts)

        declared = [header(text) for section in sections for text in _call_strings(section.call)]
        whole = {each.trigger for each in declared if not each.has_holes and each.tags and each.trigger[0] != "`"}
        self.call_markup = {tag for each in declared for tag in each.tags} | whole | self.wrapper_closers.texts
        self.other_markup = {*borders, *self.reasoning_openers, *self.reasoning_closers}
        if format.answer:
            self.other_markup |= {self.answer_opener, format.answer.closer.strip()}
        if messages:
            routing = (messages.body, messages.channel, messages.content_type, *header(messages.start).tags)
            self.other_markup |= {text for text in routing if text}
        self.texts = self.call_markup | self.other_markup | self.wrappers.texts | self.call_openers
        self.texts |= {each.trigger for each in declared}
        """Every marker."""
        self.markup = (self.texts | {text for section in sections for text in _call_strings(section.call)}) - {""}
        """A token of the vocabulary that occurs in one of these is a marker's own."""


def _call_strings(call: Call) -> list[str]:
    strings = [call.opener, *call.variants, call.closer]
    if isinstance(call.body, TagsBody):
        strings += [call.body.opener, call.body.closer]
    if isinstance(call.body, LiteralBody):
        strings.append(call.body.quote)
    return strings


lexicon = lru_cache(maxsize=256)(Lexicon)
