"""Rendering and tokenising here what a server's renderer has been seen to do alike.

A server tokenises the whole history on every turn, where we tokenise only what is new. But only the server knows the
operator's template and defaults, and a wrong prompt is worse than a slow one. So whatever is new about a request is
checked against the server first, and one difference ends the mirroring for good.
"""

import logging
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from hashlib import sha256
from itertools import pairwise, takewhile
from time import monotonic
from typing import Any

from cachetools import LRUCache

from engine_adapter import Conversation, Headers, Json, dumps
from parsers import PROBE_TOOLS, PROBES
from proxy.offload import offloaded
from proxy.prompting.codec import Codec, EncodedPrompt
from proxy.prompting.renderers import LocalRenderer, ServerRenderer, unless_refused
from proxy.prompting.shield import SEAL

log = logging.getLogger(__name__)

SAMPLE_PERIOD = 50
"""Of the requests about which nothing is new, one in so many is checked all the same."""
CANARY_SECONDS = 2.0
"""After so long with no check, a short one comes first: the server may have restarted, or be in another day."""
_MOST_CONTEXTS, _MOST_TRAITS = 1024, 512
_RESHAPED_PROBES = {"parts", "result in parts", "bare tool"}
_SIGNS_IN_JSON = (*"\\<>&'[", ": {", "null", "true", "false")
_NUMBERS_IN_JSON = [re.compile(pattern) for pattern in (r"\d\.", r"\de", r"\d{16}")]

_Shape = tuple[bool, bool]
"""Whether there is a system message, and whether there are tools. A template may have defaults for either."""


class Mirror:
    """A local template and tokenizer that stand in for one server's renderer."""

    def __init__(self, server: ServerRenderer, local: LocalRenderer, codec: Codec) -> None:
        self._server, self._local, self._codec = server, local, codec
        self.is_trusted = True
        self._checked = LRUCache[bytes, set[Hashable]](_MOST_CONTEXTS)
        """For each context, the traits of messages that have been seen to render alike in it."""
        self._checked_at: dict[_Shape, float] = {}
        self._day, self._known_requests = date.today(), 0

    @staticmethod
    def fits(server: ServerRenderer, local: LocalRenderer) -> bool:
        """Whether the probes come out alike, but for those that a server reshapes before its template sees them."""
        rendered = server.probes.keys() & local.probes.keys() - _RESHAPED_PROBES
        rendered = {name for name in rendered if not _ends_in_an_answer(PROBES[name])}
        return "question" in rendered and all(server.probes[name] == local.probes[name] for name in rendered)

    async def render(self, conversation: Conversation, headers: Headers) -> EncodedPrompt:
        """Our text where that is known to be right, and else the server's ids."""
        if not self.is_trusted or _ends_in_an_answer(conversation.messages):
            return await self._server.render(conversation, headers)
        if self._day != date.today():
            self._day = date.today()
            self._checked.clear()
        messages, ours = conversation.messages, await self._render_here(conversation)
        if ours and await self._codec.may_split_a_token(ours):
            return await self._server.render(conversation, headers)
        context, traits = await offloaded(
            lambda: (_context(conversation), set(_traits(messages))), size=len(ours or ""), messages=len(messages) // 4
        )
        if ours and traits <= self._checked.get(context, set()):
            self._known_requests += 1
            if self._known_requests % SAMPLE_PERIOD and await self._is_as_before(conversation, headers):
                return ours
        prompt = await self._check(conversation, ours, headers)
        if len(known := self._checked.get(context, set()) | traits) <= _MOST_TRAITS:
            self._checked[context] = known
        return prompt

    async def _is_as_before(self, conversation: Conversation, headers: Headers) -> bool:
        """After a pause, a short conversation of the same shape is checked."""
        shape = has_system, has_tools = _shape(conversation)
        if monotonic() - self._checked_at.get(shape, 0) > CANARY_SECONDS:
            messages = [*PROBES["system"][:has_system], *PROBES["thought and answer" if has_tools else "answer"]]
            canary = replace(conversation, messages=messages, tools=PROBE_TOOLS if has_tools else ())
            if await unless_refused(self._check(canary, await self._render_here(canary), headers)) is None:
                return False
        return self.is_trusted

    async def _check(self, conversation: Conversation, before: str | None, headers: Headers) -> EncodedPrompt:
        """The server's prompt, once it has been compared with the one that we rendered `before`."""
        theirs = await self._server.render(conversation, headers)
        # A template that prints the time may have been rendered on either side of a tick.
        is_alike = await self._is_alike(before, theirs, headers)
        is_alike = is_alike or await self._is_alike(await self._render_here(conversation), theirs, headers)
        self._checked_at[_shape(conversation)] = monotonic()
        if self.is_trusted and not is_alike:
            self.is_trusted = False
            log.warning(
                "The server's prompt differs from the one that the model's own files give, so from now on the server "
                "renders and tokenises every prompt. No wrong prompt was sent for this request.",
                extra={"fields": {"model": self._server.card.id}},
            )
        return theirs

    async def _render_here(self, conversation: Conversation) -> str | None:
        reshaped = self._server.engine.function_as_rendered
        tools = [{"type": "function", "function": reshaped(tool["function"])} for tool in conversation.tools]
        return await unless_refused(self._local.render(replace(conversation, tools=tools), {}))

    async def _is_alike(self, ours: str | None, theirs: EncodedPrompt, headers: Headers) -> bool:
        if ours is None:
            return False
        # We tokenise a prompt with shielded text ourselves in any case, so there only its text must agree.
        if SEAL in ours:
            return await self._codec.decode(theirs, headers) == ours
        return await self._codec.encode(ours, headers) == theirs


def _shape(conversation: Conversation) -> _Shape:
    return any(message["role"] == "system" for message in conversation.messages[:1]), bool(conversation.tools)


def _ends_in_an_answer(messages: Sequence[Json]) -> bool:
    """SGLang renders such a last message as the user's."""
    return bool(messages) and messages[-1]["role"] == "assistant"


def _context(conversation: Conversation) -> bytes:
    """What a template may read to decide how it writes everything else."""
    system = list(takewhile(lambda message: message["role"] == "system", conversation.messages))
    return sha256(dumps([conversation.tools, conversation.variables, system])).digest()


def _traits(messages: Sequence[Json]) -> Iterator[Hashable]:
    """The kinds of message, where they stand, and what a template or a tokenizer might treat specially in them."""
    last_question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    kinds = [(message["role"], *message, len(message.get("tool_calls", ())) > 1) for message in messages]
    yield from pairwise([None, *kinds, None])
    yield len(messages).bit_length()
    for at, (kind, message) in enumerate(zip(kinds, messages, strict=True)):
        yield kind, at < last_question, bool(message["content"])
        for trait in _traits_of(message):
            yield message["role"], trait


def _traits_of(message: Mapping[str, Any]) -> Iterator[Hashable]:
    for key in ("content", "reasoning_content"):
        if text := message.get(key):
            yield key, "size", len(text).bit_length() // 2
            yield key, text[0].isspace(), text[-1].isspace(), text[0] in "{[", text.isascii(), SEAL in text
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        yield "arguments", len(arguments).bit_length() // 2, arguments.isascii()
        yield from (sign for sign in _SIGNS_IN_JSON if sign in arguments)
        yield from (number for number in _NUMBERS_IN_JSON if number.search(arguments))
