"""Between text and token ids. This base is for an engine that takes only text, where no string can be shielded."""

import re
from array import array
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias, TypeVar

from engine_adapter import Headers, Stream
from parsers import Vocabulary
from proxy.prompting.detokenizers import Detokenizer, ServerDetokenizer
from proxy.prompting.shield import Shield, unshielded

T = TypeVar("T")
EncodedPrompt = list[int] | str
PackedPrompt: TypeAlias = "array[int] | str"
"""A prompt as a running stream keeps it. A list of ids would take nine times the memory."""
_LIKE_HTML = re.compile(r"</?(?!pad>|unk>|bos>|eos>)[A-Za-z0-9]+>")


def packed(tokens: EncodedPrompt) -> PackedPrompt:
    return tokens if isinstance(tokens, str) else array("I", tokens)


def unlike_prose(tokens: Iterable[str]) -> frozenset[str]:
    """Without ids, `<s>` is likelier a tag that the model spelled than the token."""
    return frozenset(token for token in tokens if not _LIKE_HTML.fullmatch(token))


class Codec:
    vocabulary = Vocabulary()
    exact = False
    """Each id's own text is known, so the output can be cut between any two ids."""
    control_texts: frozenset[str] = frozenset()
    """The special tokens to take out of output that comes without ids."""
    foreign_tokens: frozenset[str] = frozenset()
    """The model's tokens that mean nothing in its format. One in a reply suggests that the format is wrong."""

    def __init__(self, shield: Shield = unshielded) -> None:
        self.shield = shield

    async def shielded(self, build: Callable[[Shield], Awaitable[T]], headers: Headers) -> tuple[T, Shield]:
        """`build` passes every string of a request through the shield that it is given. It may be run twice."""
        return await build(self.shield), self.shield

    async def encode(
        self, text: str, headers: Headers, continues: bool = False, most: int | None = None
    ) -> EncodedPrompt:
        """`continues` says that the text follows other tokens, so that it gets no space put before it.

        A codec may refuse a text as soon as it is plainly longer than `most` tokens.
        """
        return text

    async def pack(self, text: str, headers: Headers, most: int | None = None) -> PackedPrompt:
        """`encode`, for a whole prompt."""
        return packed(await self.encode(text, headers, most=most))

    async def may_split_a_token(self, text: str) -> bool:
        """Whether `encode` may give other ids for the same characters than a tokenizer that reads the text whole."""
        return False

    async def decode(self, tokens: EncodedPrompt, headers: Headers) -> str:
        assert isinstance(tokens, str)
        return tokens

    def unparsed(self, stream: Stream, headers: Headers) -> Stream:
        """A chat route's steps with the text of their ids, where our detokenizer needs that and can be given it."""
        return stream

    def detokenizer(self) -> Detokenizer:
        return ServerDetokenizer(self.vocabulary.markers)
