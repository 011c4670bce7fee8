"""The model's tokens as a grammar sees them.

An added token, special or not, is reached only by naming its id. Text in a grammar is always matched, and always
forced, as ordinary tokens. Added whitespace is the exception: some vocabularies have no other way to write it.
"""

import json
from functools import cached_property
from typing import TYPE_CHECKING

from llguidance import LLTokenizer, TokenizerWrapper

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class ModelVocabulary:
    """The model's tokenizer, the size of its logits, and its added tokens."""

    def __init__(self, tokenizer: "Tokenizer", size: int) -> None:
        """`size` is the width of the model's logits, which may differ from the tokenizer's length."""
        self.tokenizer, self.size = tokenizer, size
        self.added = frozenset(
            id for id, token in tokenizer.get_added_tokens_decoder().items() if token.content.strip(" \t\r\n▁")
        )

    @cached_property
    def for_grammars(self) -> LLTokenizer:
        """The vocabulary for llguidance. It takes up to a second, and raises ValueError if tokens are not bytes."""
        return LLTokenizer(TokenizerWrapper(_GrammarTokenizer(self)))


class _GrammarTokenizer:
    """A custom tokenizer for llguidance, whose own would turn the forced text `<think>` into that token's id."""

    bos_token_id = None

    def __init__(self, vocabulary: ModelVocabulary) -> None:
        description = json.loads(vocabulary.tokenizer.to_str()) | {"padding": None, "truncation": None}
        for token in description["added_tokens"]:
            token["special"] = token["id"] in vocabulary.added
        self._added = {token["id"]: token["content"] for token in description["added_tokens"] if token["special"]}
        self._stock = LLTokenizer(json.dumps(description), eos_token=0, slices=[])
        known = min(vocabulary.size, self._stock.vocab_size)
        # The end of a grammar is an id that the model does not have, since stop ids differ between requests.
        self.eos_token_id = vocabulary.size
        self.tokens = [self._stock.decode_bytes([id]) for id in range(known)]
        self.tokens += [b""] * (vocabulary.size - known) + [b"<end>"]
        self.special_token_ids = [*(id for id in vocabulary.added if id < known), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = []
        for id in self._stock.tokenize_bytes(text):
            ids += self._stock.greedy_tokenize(self._added[id]) if id in self._added else [id]
        return ids
