"""Between text and token ids. This base is for an engine that takes only text, where no string can be shielded."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

from engine_adapter.contract import Headers, Step
from parsers import Vocabulary
from proxy.prompting.shield import Shield, unshielded

Tokens = list[int] | str
Visit = Callable[[Shield], Awaitable[object]]


class Detokenizer:
    """Gives each id of a step the text that it adds."""

    def __init__(self, known: Mapping[int, str]) -> None:
        self._known = known

    def __call__(self, step: Step) -> Iterable[tuple[int, str]]:
        """With no tokenizer, only markers have a known text. What lies between goes to the first token there."""
        rest, texts, first = step.text, [""] * len(step.ids), 0
        for at, id in enumerate(step.ids):
            if id in self._known:
                before, found, rest = rest.partition(self._known[id])
                texts[first] += before
                texts[at] += found
                first = min(at + 1, len(texts) - 1)
        texts[first] += rest
        return zip(step.ids, texts, strict=True)

    def flush(self) -> str:
        """Whole characters that were still held when the turn ended."""
        return ""


class Codec:
    vocabulary = Vocabulary()
    exact = False
    """Each id's own text is known, so the output can be cut between any two ids."""

    async def shield_for(self, visit: Visit, headers: Headers) -> Shield:
        """`visit` passes every string of the request through the shield that it is given."""
        return unshielded

    async def encode(self, text: str, headers: Headers, continues: bool = False) -> Tokens:
        """`continues` says that the text follows other tokens, so that it gets no space put before it."""
        return text

    async def decode(self, tokens: Tokens, headers: Headers) -> str:
        assert isinstance(tokens, str)
        return tokens

    def detokenizer(self, prompt: Sequence[int] | str) -> Detokenizer:
        return Detokenizer(self.vocabulary.markers)
