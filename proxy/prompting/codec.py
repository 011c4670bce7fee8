"""Between text and token ids. This base is for an engine that takes only text, where no string can be shielded."""

from collections.abc import Awaitable, Callable

from engine_adapter.contract import Headers
from parsers import Vocabulary
from proxy.prompting.detokenizers import Detokenizer, MarkerDetokenizer
from proxy.prompting.shield import Shield, unshielded

Tokens = list[int] | str
Visit = Callable[[Shield], Awaitable[object]]


class Codec:
    vocabulary = Vocabulary()
    exact = False
    """Each id's own text is known, so the output can be cut between any two ids."""

    async def shield_for(self, visit: Visit, headers: Headers) -> Shield:
        """`visit` passes every string of the request through the shield that it is given."""
        return unshielded

    async def encode(self, text: str, headers: Headers, continues: bool = False, most: int | None = None) -> Tokens:
        """`continues` says that the text follows other tokens, so that it gets no space put before it.

        A codec may refuse a text as soon as it is plainly longer than `most` tokens.
        """
        return text

    async def decode(self, tokens: Tokens, headers: Headers) -> str:
        assert isinstance(tokens, str)
        return tokens

    def detokenizer(self) -> Detokenizer:
        return MarkerDetokenizer(self.vocabulary.markers)
