"""The markers of a format, sorted by what each does. Worked out once for a format."""

from functools import lru_cache

from parsers.declaration import Call, EnvelopeBody, Format, LiteralBody, PythonBody, TagsBody
from parsers.header import header
from parsers.tape import markers


def triggers(call: Call) -> tuple[str, ...]:
    """What a call begins with: its opener or, where it has none, its body's first bracket."""
    if call.opener:
        return tuple(header(opener).trigger for opener in (call.opener, *call.variants))
    return {EnvelopeBody: ("{", "["), PythonBody: ("[",)}.get(type(call.body), ())


class Lexicon:
    def __init__(self, format: Format) -> None:
        sections, messages = format.calls, format.messages
        self.wrappers = markers(*(section.opener.strip() for section in sections))
        self.wrapper_closers = markers(*(section.closer.strip() for section in sections))
        unwrapped = [section.call for section in sections if not section.required]
        self.call_starts = markers(*self.wrappers.texts, *(text for call in unwrapped for text in triggers(call)))
        self.bare_starts = {text for call in unwrapped if not call.opener for text in triggers(call)}
        self.reasoning_openers = {span.opener.strip() for span in format.reasoning}
        self.reasoning_closers = {span.closer.strip() for span in format.reasoning}
        self.answer_opener = format.answer.opener.strip() if format.answer else ""
        self.turn_ends = markers(*format.ends)

        self.call_closers = markers(*(header(section.call.closer).trigger for section in sections))
        openers = [text for section in sections if section.call.opener for text in triggers(section.call)]
        borders = [*format.ends, *([messages.end, messages.start] if messages else [])]
        self.sequels = markers(*openers, *self.wrappers.texts, *self.wrapper_closers.texts, *borders)
        """What can follow a call."""

        declared = [text for section in sections for text in _call_strings(section.call)]
        self.call_markup = {tag for text in declared for tag in header(text).tags} | self.wrapper_closers.texts
        self.call_markup |= {header(text).trigger for text in declared if "{" not in text} - {"```", ""}
        self.other_markup = {*borders, *self.reasoning_openers, *self.reasoning_closers}
        if format.answer:
            self.other_markup |= {self.answer_opener, format.answer.closer.strip()}
        if messages:
            routing = (messages.body, messages.channel, messages.content_type, *header(messages.start).tags)
            self.other_markup |= {text for text in routing if text}
        self.texts = self.call_markup | self.other_markup | self.wrappers.texts | set(openers)
        self.texts |= {header(text).trigger for text in declared} - {"```", ""}
        """Every marker. A token of the vocabulary that occurs in one of them is that marker's own."""


def _call_strings(call: Call) -> list[str]:
    strings = [call.opener, *call.variants, call.closer]
    if isinstance(call.body, TagsBody):
        strings += [call.body.opener, call.body.closer]
    if isinstance(call.body, LiteralBody):
        strings.append(call.body.quote)
    return strings


lexicon = lru_cache(maxsize=256)(Lexicon)
