"""Compiles grammars. Each is compiled once, off the event loop, and a request waits for no grammar but its own."""

import asyncio

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine_adapter.local.constraints.guide import GrammarError
from engine_adapter.local.constraints.vocabulary import ModelVocabulary

MAX_COMPILED_GRAMMARS = 64
# Verbose errors would quote the output so far and the whole grammar.
LIMITS = LLParserLimits(verbose_errors=False)


class GrammarCache:
    """The most recently used grammars, compiled. It must be made inside a running event loop."""

    def __init__(self, vocabulary: ModelVocabulary) -> None:
        self._tokenizer = asyncio.create_task(asyncio.to_thread(_prepare, vocabulary))
        self._compiled: LRUCache[str, asyncio.Task[LLMatcher | str]] = LRUCache(MAX_COMPILED_GRAMMARS)

    async def matcher(self, grammar: str) -> LLMatcher:
        """A new matcher at the start of the grammar. Raises `GrammarError` if the grammar does not compile."""
        if grammar not in self._compiled:
            self._compiled[grammar] = asyncio.create_task(self._compile(grammar))
        # The task must survive this request's cancellation, since others may be waiting for the same grammar.
        compiled = await asyncio.shield(self._compiled[grammar])
        if isinstance(compiled, str):
            raise GrammarError(compiled)
        return compiled.deep_copy()

    async def _compile(self, grammar: str) -> LLMatcher | str:
        tokenizer = await self._tokenizer
        return tokenizer if isinstance(tokenizer, str) else await asyncio.to_thread(compile_grammar, grammar, tokenizer)


def compile_grammar(grammar: str, tokenizer: LLTokenizer) -> LLMatcher | str:
    """The grammar's matcher, or an error message."""
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # Builds the first states of the lexer, which every copy then inherits.
    return matcher.get_error() or matcher


def _prepare(vocabulary: ModelVocabulary) -> LLTokenizer | str:
    """The vocabulary as llguidance needs it, or an error message."""
    try:
        return vocabulary.for_grammars
    except ValueError as error:
        return f"this model's tokenizer cannot be used with a grammar: {error}"
