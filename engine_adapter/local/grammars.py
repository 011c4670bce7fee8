"""Compiled grammars. Each is compiled once, off the event loop, and a request waits for no grammar but its own."""

import asyncio

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine_adapter.local.guide import GrammarError
from engine_adapter.local.vocabulary import Vocabulary

CAPACITY = 64
# Verbose errors would quote the output so far and the whole grammar.
LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        """Needs a running event loop."""
        self._tokenizer = asyncio.create_task(asyncio.to_thread(_prepare, vocabulary))
        self._compiled: LRUCache[str, asyncio.Task[LLMatcher | str]] = LRUCache(CAPACITY)

    async def matcher(self, grammar: str) -> LLMatcher:
        """A matcher of its own for the caller, at the start of the grammar."""
        if grammar not in self._compiled:
            self._compiled[grammar] = asyncio.create_task(self._compile(grammar))
        # Shielded, because other requests may wait for the same grammar when this one's client leaves.
        compiled = await asyncio.shield(self._compiled[grammar])
        if isinstance(compiled, str):
            raise GrammarError(compiled)
        return compiled.deep_copy()

    async def _compile(self, grammar: str) -> LLMatcher | str:
        tokenizer = await self._tokenizer
        return tokenizer if isinstance(tokenizer, str) else await asyncio.to_thread(compile_grammar, grammar, tokenizer)


def compile_grammar(grammar: str, tokenizer: LLTokenizer) -> LLMatcher | str:
    """The matcher, or what is wrong."""
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # Builds the first states of the lexer, which every copy then inherits.
    return matcher.get_error() or matcher


def _prepare(vocabulary: Vocabulary) -> LLTokenizer | str:
    try:
        return vocabulary.for_grammars
    except ValueError as error:
        return f"this model's tokenizer cannot be used with a grammar: {error}"
