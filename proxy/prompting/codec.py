"""The interface between text and token ids, and the cache of ids that its two implementations use."""

import re
import threading
from array import array
from collections.abc import Awaitable, Callable, Iterable, Sequence
from hashlib import sha256
from typing import TypeAlias, TypeVar

from cachetools import LRUCache

from engine_adapter import Headers, Stream
from parsers import Vocabulary
from proxy.prompting.detokenizers import Detokenizer, ServerDetokenizer
from proxy.prompting.shield import Shield, unshielded

T = TypeVar("T")
EncodedPrompt = list[int] | str
"""Token ids, or text for an engine that takes no ids."""
PackedPrompt: TypeAlias = "array[int] | str"
"""A prompt as it is kept while its reply streams. A list of ids would take nine times the memory."""
_LIKE_HTML = re.compile(r"</?(?!pad>|unk>|bos>|eos>)[A-Za-z0-9]+>")
_MAX_CACHED_IDS = 4_000_000
_ENTRY_OVERHEAD_IDS = 64
"""The memory of a cache entry's key and bookkeeping, counted in ids."""


def packed(tokens: EncodedPrompt) -> PackedPrompt:
    return tokens if isinstance(tokens, str) else array("I", tokens)


def without_html_lookalikes(tokens: Iterable[str]) -> frozenset[str]:
    """Leave out the tokens that look like HTML. In text with no ids, `<s>` is likelier a tag than the token."""
    return frozenset(token for token in tokens if not _LIKE_HTML.fullmatch(token))


class Codec:
    """Converts between text and ids for one model.

    This base class serves an engine that takes only text: it passes text through, and can shield nothing. `LocalCodec`
    uses the model's own tokenizer, and `ServerCodec` the server's tokenising routes.
    """

    vocabulary = Vocabulary()
    has_tokenizer = False
    """The model's tokenizer is loaded here. So each id's text is known, and output can be cut between any two ids."""
    control_texts: frozenset[str] = frozenset()
    """The special tokens to remove from output that comes without ids."""
    foreign_tokens: frozenset[str] = frozenset()
    """The model's tokens that mean nothing in its format. One in a reply suggests that the format is wrong."""

    def __init__(self, shield: Shield = unshielded) -> None:
        self.shield = shield

    async def shielded(self, build: Callable[[Shield], Awaitable[T]], headers: Headers) -> tuple[T, Shield]:
        """Run `build`, which passes each string of a request through the shield that it is given.

        Returns the result and that shield. `build` is run again if the request turns out to need a wider shield.
        """
        return await build(self.shield), self.shield

    async def encode(
        self, text: str, headers: Headers, continues: bool = False, max_tokens: int | None = None
    ) -> EncodedPrompt:
        """Tokenise text, in which sealed control tokens become ordinary tokens.

        `continues` says that the text follows other tokens, so no space is put before it. A codec may refuse the text
        as soon as it is plainly longer than `max_tokens`.
        """
        return text

    async def pack(self, text: str, headers: Headers, max_tokens: int | None = None) -> PackedPrompt:
        """`encode` a whole prompt into its compact form."""
        return packed(await self.encode(text, headers, max_tokens=max_tokens))

    async def may_split_a_token(self, text: str) -> bool:
        """Whether `encode` may give other ids for this text than a tokenizer that reads it whole would."""
        return False

    async def decode(self, tokens: EncodedPrompt, headers: Headers) -> str:
        assert isinstance(tokens, str)
        return tokens

    def with_raw_text(self, stream: Stream, headers: Headers) -> Stream:
        """A chat route's stream, with each step's text rebuilt from its ids if our detokenizer needs that."""
        return stream

    def detokenizer(self) -> Detokenizer:
        return ServerDetokenizer(self.vocabulary.markers)


class IdCache:
    """The ids of recently tokenised texts, so that an agent's next turn costs only what is new in it.

    The keys are hashes, so no text is kept.
    """

    def __init__(self) -> None:
        self._ids = LRUCache[bytes, Sequence[int]](_MAX_CACHED_IDS, lambda ids: len(ids) + _ENTRY_OVERHEAD_IDS)
        self._lock = threading.Lock()

    def get(self, text: str) -> Sequence[int] | None:
        key = _cache_key(text)
        with self._lock:
            return self._ids.get(key)

    def put(self, text: str, ids: Sequence[int]) -> None:
        if len(ids) < _MAX_CACHED_IDS // 4:
            key, compact = _cache_key(text), array("I", ids)
            with self._lock:
                self._ids[key] = compact


def _cache_key(text: str) -> bytes:
    return sha256(text.encode(errors="surrogatepass")).digest()
