"""Writes a sequence's updates as choices on the wire. Text is sent in whole characters only."""

from tokenizers import Tokenizer

from engine_adapter.detokenizer import IncrementalDetokenizer, TokenDecoder
from engine_adapter.json_text import Json
from engine_adapter.local.http.protocol import CompletionRequest
from engine_adapter.local.sequence import SampleLogprobs, SequenceUpdate


class ChoiceWriter:
    """Turns one sequence's updates into the `choices` entries of a completion."""

    def __init__(self, index: int, request: CompletionRequest, tokenizer: Tokenizer) -> None:
        self._index, self._request = index, request
        self._text = IncrementalDetokenizer(TokenDecoder(tokenizer, request.skip_special_tokens))
        self._names = TokenDecoder(tokenizer)
        """Spells the tokens in logprobs, which show special tokens even where the text skips them."""
        self._offset = 0

    def render(self, update: SequenceUpdate) -> Json:
        stop = update.tokens[-1] if update.finish == "stop" else None
        silent = None if self._request.include_stop_str_in_output else stop
        texts = ["" if token == silent else self._text.add(token) for token in update.tokens]
        if update.finish:
            texts[-1] += self._text.held_text()
        return {
            "index": self._index,
            "text": "".join(texts),
            "token_ids": update.tokens if self._request.return_token_ids else None,
            "logprobs": self._logprobs(update.tokens, texts, update.logprobs) if update.logprobs else None,
            "finish_reason": update.finish,
            "stop_reason": stop if stop in (self._request.stop_token_ids or ()) else None,
        }

    def _logprobs(self, tokens: list[int], texts: list[str], logprobs: list[SampleLogprobs]) -> Json:
        offsets = []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        return {
            "tokens": [self._names.decode([token]) for token in tokens],
            "token_logprobs": [each.chosen for each in logprobs],
            "top_logprobs": [self._top(each) for each in logprobs],
            "text_offset": offsets,
        }

    def _top(self, logprobs: SampleLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in logprobs.top:
            # Parts of characters all decode to U+FFFD, so the likeliest one keeps that key.
            top.setdefault(self._names.decode([token]), value)
        return top
