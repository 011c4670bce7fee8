"""Incremental detokenization: the text that each new token adds, in whole characters.

The bundled engine uses it for its replies, and the proxy for the ids that any engine returns. It does not use
`tokenizers.DecodeStream`, which raises when a stray byte follows a character that was spelled in byte tokens.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PARTIAL_CHARACTER = "\ufffd"
"""What the first bytes of a character decode to."""
MOST_HELD_TOKENS = 64
"""If text still ends in `PARTIAL_CHARACTER` after this many tokens, the model really wrote that."""


class TokenDecoder:
    """Decodes ids as they read in the middle of a text. One can serve all the streams of a model."""

    def __init__(self, tokenizer: "Tokenizer", skip_special_tokens: bool = False) -> None:
        self.tokenizer, self._skips_special = tokenizer, skip_special_tokens
        self.known: dict[int, str] = {}
        """The text of each token seen so far that holds only whole characters."""
        # Some decoders drop the space before a text's first word, so ids are decoded after a word of our own.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(tokenizer.decode(self._lead, skip_special_tokens=skip_special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode([*self._lead, *ids], skip_special_tokens=self._skips_special)
        return text[self._lead_length :]


class IncrementalDetokenizer:
    """One stream's tokens as text. A token that ends inside a character is held until the character is complete."""

    def __init__(self, decoder: TokenDecoder) -> None:
        self._decoder, self._known = decoder, decoder.known
        self.held: list[int] = []

    def add(self, id: int) -> str:
        if not self.held and (text := self._known.get(id)) is not None:
            return text
        self.held.append(id)
        text = self._decoder.decode(self.held)
        if text.endswith(PARTIAL_CHARACTER) and len(self.held) < MOST_HELD_TOKENS:
            return ""
        if len(self.held) == 1 and PARTIAL_CHARACTER not in text:
            self._known[id] = text
        self.held = []
        return text

    def held_text(self) -> str:
        return self._decoder.decode(self.held)
