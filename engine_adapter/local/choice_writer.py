"""A sequence's updates as choices on the wire. Text leaves in whole characters only."""

from tokenizers import Tokenizer

from engine_adapter.contract import Json
from engine_adapter.local.protocol import Completion
from engine_adapter.local.sequence import Logprobs, Update

MOST_HELD = 64
"""Text that still ends in a replacement character after this many tokens really does."""


class ChoiceWriter:
    def __init__(self, index: int, request: Completion, tokenizer: Tokenizer) -> None:
        self._index, self._request, self._tokenizer = index, request, tokenizer
        # Some decoders drop the space before a first word, so tokens are decoded after a word of our own.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_text = tokenizer.decode(self._lead, skip_special_tokens=request.skip_special_tokens)
        self._held: list[int] = []
        self._offset = 0

    def render(self, update: Update) -> Json:
        stop = update.tokens[-1] if update.finish == "stop" else None
        silent = None if self._request.include_stop_str_in_output else stop
        texts = ["" if token == silent else self._decode(token) for token in update.tokens]
        if update.finish:
            texts[-1] += self._spell(self._held, skip_special=self._request.skip_special_tokens)
        return {
            "index": self._index,
            "text": "".join(texts),
            "token_ids": update.tokens if self._request.return_token_ids else None,
            "logprobs": self._logprobs(update.tokens, texts, update.logprobs) if update.logprobs else None,
            "finish_reason": update.finish,
            "stop_reason": stop if stop in (self._request.stop_token_ids or ()) else None,
        }

    def _decode(self, token: int) -> str:
        """Not by `DecodeStream`, which raises when a stray byte follows a character that was spelled in bytes."""
        self._held.append(token)
        text = self._spell(self._held, skip_special=self._request.skip_special_tokens)
        if text.endswith("\ufffd") and len(self._held) < MOST_HELD:
            return ""
        self._held.clear()
        return text

    def _spell(self, tokens: list[int], *, skip_special: bool = False) -> str:
        text: str = self._tokenizer.decode(self._lead + tokens, skip_special_tokens=skip_special)
        return text.removeprefix(self._lead_text)

    def _logprobs(self, tokens: list[int], texts: list[str], logprobs: list[Logprobs]) -> Json:
        offsets = []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        return {
            "tokens": [self._spell([token]) for token in tokens],
            "token_logprobs": [each.chosen for each in logprobs],
            "top_logprobs": [self._top(each) for each in logprobs],
            "text_offset": offsets,
        }

    def _top(self, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in logprobs.top:
            top.setdefault(self._spell([token]), value)  # Parts of characters are all spelled alike.
        return top
