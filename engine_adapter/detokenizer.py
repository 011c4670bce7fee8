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
MAX_HELD_TOKENS = 64
"""If text still ends in `PARTIAL_CHARACTER` after this many tokens, the model really wrote that."""


class TokenDecoder:
    """Decodes ids as they read in the middle of a text. All the streams of a model can share one."""

    def __init__(self, tokenizer: "Tokenizer", skip_special_tokens: bool = False) -> None:
        self.tokenizer, self._skips_special = tokenizer, skip_special_tokens
        self.known: dict[int, str] = {}
        """A cache of each token's text, for the tokens seen so far that hold only whole characters."""
        # Some decoders drop the space before a text's first word, so ids are decoded after a word of our own.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_length = len(tokenizer.decode(self._lead, skip_special_tokens=skip_special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode([*self._lead, *ids], skip_special_tokens=self._skips_special)
        return text[self._lead_length :]


class IncrementalDetokenizer:
    """Turns one stream's ids into text. A token that ends inside a character is held until that is complete."""

    def __init__(self, decoder: TokenDecoder) -> None:
        self._decoder, self._known = decoder, decoder.known
        self.held: list[int] = []

    def add(self, id: int) -> str:
        """The text that this token adds, which is empty while a character is incomplete."""
        if not self.held and (text := self._known.get(id)) is not None:
            return text
        self.held.append(id)
        text = self._decoder.decode(self.held)
        if text.endswith(PARTIAL_CHARACTER) and len(self.held) < MAX_HELD_TOKENS:
            return ""
        if len(self.held) == 1 and PARTIAL_CHARACTER not in text:
            self._known[id] = text
        self.held = []
        return text

    def held_text(self) -> str:
        return self._decoder.decode(self.held)
