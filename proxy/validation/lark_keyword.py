"""Matching a custom tool's input against its Lark grammar, with llguidance, whose dialect those grammars are in."""

from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper


class _ByteVocabulary:
    """A vocabulary in which each byte is a token."""

    eos_token_id, bos_token_id = 256, None
    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_ByteVocabulary()), slices=[])


class FollowsGrammar:
    """Our Lark keyword, for jsonschema-rs. A grammar that llguidance cannot compile or afford accepts any text."""

    def __init__(self, schema: Any, definition: Any, path: Any) -> None:
        self._definition = definition

    def validate(self, text: Any) -> None:
        if not (isinstance(text, str) and isinstance(self._definition, str)):
            return
        matcher = LLMatcher(_tokenizer(), LLMatcher.grammar_from_lark(self._definition), log_level=0)
        data = text.encode()
        taken = matcher.try_consume_tokens(list(data))
        if matcher.is_error():
            return
        if taken < len(data):
            line = data[data.rfind(b"\n", 0, taken) + 1 :].partition(b"\n")[0].decode()
            raise ValueError(f"the input leaves its grammar in the line {line[:100]!r}")
        if not matcher.is_accepting():
            raise ValueError("the input ends before its grammar does")
