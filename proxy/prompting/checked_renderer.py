"""Rendering and tokenising a prompt here, where that has been checked to give the same ids as the server's renderer.

A server tokenises the whole history on every turn, while we tokenise only what is new. But only the server knows the
operator's template and defaults, and a wrong prompt is worse than a slow one. So the server sees every message once:
it renders each request's new messages, and its ids are compared with ours. After one difference, it renders everything.

The whole request is compared if its context or one of its features is new. The context is the tools, variables and
system messages. Features are coarse facts about the messages, such as their order and size.
"""

import logging
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from hashlib import sha256
from itertools import chain, pairwise, takewhile
from typing import Any

from cachetools import LRUCache

from engine_adapter import Conversation, Headers, Json, dumps
from parsers import PROBES
from proxy.offload import offloaded
from proxy.prompting.codec import Codec, EncodedPrompt
from proxy.prompting.renderers import LocalRenderer, ServerRenderer, unless_refused
from proxy.prompting.shield import SEAL

log = logging.getLogger(__name__)

SAMPLE_PERIOD = 50
"""Of the requests with a known context and features, one in this many is still compared whole."""
MIN_LOCAL_BYTES = 4096
"""A request with less than this is cheaper for the server to render than for us to render and compare."""
_MAX_CONTEXTS = 1024
_MAX_PREFIXES = 16_384
_PREFIXES_KEPT_PER_REQUEST = 4
"""A client may rewrite its last few messages on the next turn, so the prefixes before those are remembered too."""
_MAX_FEATURES_PER_CONTEXT = 512
_RESHAPED_PROBES = {"parts", "result in parts", "bare tool"}
"""The probes that a server changes before its template sees them, so that ours may differ harmlessly."""
_SIGNS_IN_JSON = (*"\\<>&'[", ": {", "null", "true", "false")
"""Parts of a call's arguments that templates escape or print in different ways. So are the numbers below."""
_NUMBERS_IN_JSON = [re.compile(pattern) for pattern in (r"\d\.", r"\de", r"\d{16}")]


class CheckedRenderer:
    """Renders with the local template in place of the server, for the kinds of request on which the two agreed."""

    def __init__(self, server: ServerRenderer, local: LocalRenderer, codec: Codec) -> None:
        self._server, self._local, self._codec = server, local, codec
        self.is_trusted = True
        self._checked = LRUCache[bytes, set[Hashable]](_MAX_CONTEXTS)
        """For each context, the features that have been seen to render alike in it."""
        self._checked_prefixes = LRUCache[bytes, bool](_MAX_PREFIXES)
        """Hashes of the conversations whose every message the server has rendered as we do."""
        self._day = date.today()
        self._known_requests = 0

    @staticmethod
    def probes_agree(server: ServerRenderer, local: LocalRenderer) -> bool:
        """Whether both renderers give the same text for every probe that can be compared."""
        rendered = (server.probes.keys() & local.probes.keys()) - _RESHAPED_PROBES
        rendered = {name for name in rendered if not _ends_in_an_answer(PROBES[name])}
        return "question" in rendered and all(server.probes[name] == local.probes[name] for name in rendered)

    async def render(self, conversation: Conversation, headers: Headers) -> EncodedPrompt:
        """Our own text where that is known to be right, and otherwise the server's prompt."""
        messages = conversation.messages
        if not self.is_trusted or _ends_in_an_answer(messages) or _is_small(conversation):
            return await self._server.render(conversation, headers)
        if self._day != date.today():  # A template may print the date.
            self._day = date.today()
            self._checked.clear()
        ours = await self._render_here(conversation)
        if ours and await self._codec.may_split_a_token(ours):
            return await self._server.render(conversation, headers)
        context, features, prefixes = await offloaded(
            lambda: (context := _context(conversation), set(_features(messages)), _prefix_hashes(context, messages)),
            size=len(ours or ""),
            messages=len(messages) // 4,
        )
        prompt: EncodedPrompt | None = None
        if ours and features <= self._checked.get(context, set()):
            self._known_requests += 1
            if self._known_requests % SAMPLE_PERIOD and await self._new_messages_agree(conversation, prefixes, headers):
                prompt = ours
        if prompt is None:
            prompt = await self._compare(conversation, ours, headers)
            if len(known := self._checked.get(context, set()) | features) <= _MAX_FEATURES_PER_CONTEXT:
                self._checked[context] = known
        self._checked_prefixes.update(dict.fromkeys(prefixes[-_PREFIXES_KEPT_PER_REQUEST:], True))
        return prompt

    async def _new_messages_agree(self, conversation: Conversation, prefixes: list[bytes], headers: Headers) -> bool:
        """Compare an excerpt with the messages that are new, or else the last one, in case the server has restarted."""
        known = next(
            (count for count in range(len(prefixes), 0, -1) if prefixes[count - 1] in self._checked_prefixes), 0
        )
        excerpt = _excerpt(conversation, min(known, len(prefixes) - 1))
        theirs = await unless_refused(self._compare(excerpt, await self._render_here(excerpt), headers))
        return theirs is not None and self.is_trusted

    async def _compare(self, conversation: Conversation, ours: str | None, headers: Headers) -> EncodedPrompt:
        """Get the server's prompt, and compare it with ours. After a difference, we render no more prompts here."""
        theirs = await self._server.render(conversation, headers)
        # A template may print the time, which may have moved on since we rendered. So a mismatch is rendered again.
        is_alike = await self._is_alike(ours, theirs, headers)
        is_alike = is_alike or await self._is_alike(await self._render_here(conversation), theirs, headers)
        if self.is_trusted and not is_alike:
            self.is_trusted = False
            log.warning(
                "The server's prompt differs from the one that the model's own files give, so from now on the server "
                "renders and tokenises every prompt. No wrong prompt was sent for this request.",
                extra={"fields": {"model": self._server.card.id}},
            )
        return theirs

    async def _render_here(self, conversation: Conversation) -> str | None:
        """Our text for the conversation as the server would hand it to the template. None if the template refuses."""
        reshaped = self._server.engine.function_as_rendered
        tools = [{"type": "function", "function": reshaped(tool["function"])} for tool in conversation.tools]
        return await unless_refused(self._local.render(replace(conversation, tools=tools), {}))

    async def _is_alike(self, ours: str | None, theirs: EncodedPrompt, headers: Headers) -> bool:
        if ours is None:
            return False
        # We always tokenise a prompt with a seal in it ourselves, so only its text has to agree.
        if SEAL in ours:
            return await self._codec.decode(theirs, headers) == ours
        return await self._codec.encode(ours, headers) == theirs


def _is_small(conversation: Conversation) -> bool:
    size = 0
    for part in chain(conversation.tools, conversation.messages):
        if (size := size + len(dumps(part))) >= MIN_LOCAL_BYTES:
            return False
    return True


def _excerpt(conversation: Conversation, start: int) -> Conversation:
    """A short conversation that ends with the messages from `start` on.

    It has a system message and tools only if the whole one does, since a template may have a default for either.
    """
    messages = conversation.messages
    system_count = len(_system_messages(conversation))
    while start > 0 and messages[start]["role"] == "tool":  # A result needs its call.
        start -= 1
    rest = messages[max(start, system_count) :]
    system = PROBES["system"][:1] if system_count else []
    question = [] if rest and rest[0]["role"] == "user" else PROBES["question"]
    return replace(conversation, messages=[*system, *question, *rest], tools=conversation.tools[:1])


def _prefix_hashes(context: bytes, messages: Sequence[Json]) -> list[bytes]:
    """For each message, a hash of the conversation up to and including it."""
    running, hashes = sha256(context), []
    for message in messages:
        running.update(dumps(message))
        hashes.append(running.digest())
    return hashes


def _system_messages(conversation: Conversation) -> list[Json]:
    return list(takewhile(lambda message: message["role"] == "system", conversation.messages))


def _ends_in_an_answer(messages: Sequence[Json]) -> bool:
    """SGLang renders a final assistant message as the user's, so such a conversation is left to the server."""
    return bool(messages) and messages[-1]["role"] == "assistant"


def _context(conversation: Conversation) -> bytes:
    """A hash of what a template may read to decide how it writes everything else."""
    return sha256(dumps([conversation.tools, conversation.variables, _system_messages(conversation)])).digest()


def _features(messages: Sequence[Json]) -> Iterator[Hashable]:
    """The kinds of message, where they stand, and what a template or a tokenizer might treat specially in them."""
    last_question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    kinds = [(message["role"], *message, len(message.get("tool_calls", ())) > 1) for message in messages]
    yield from pairwise([None, *kinds, None])
    yield len(messages).bit_length()
    for at, (kind, message) in enumerate(zip(kinds, messages, strict=True)):
        yield kind, at < last_question, bool(message["content"])
        for feature in _features_of(message):
            yield message["role"], feature


def _features_of(message: Mapping[str, Any]) -> Iterator[Hashable]:
    """The features of one message's text and arguments. Sizes are rounded to a power of four."""
    for key in ("content", "reasoning_content"):
        if text := message.get(key):
            yield key, "size", len(text).bit_length() // 2
            yield key, text[0].isspace(), text[-1].isspace(), text[0] in "{[", text.isascii(), SEAL in text
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        yield "arguments", len(arguments).bit_length() // 2, arguments.isascii()
        yield from (sign for sign in _SIGNS_IN_JSON if sign in arguments)
        yield from (number for number in _NUMBERS_IN_JSON if number.search(arguments))
