"""Each piece of a response's text gets the log-probabilities of its own tokens."""

from itertools import pairwise
from random import Random

import pytest

from engine_adapter.contract import Logprob
from proxy.dialects.responses.text_logprobs import LogprobMatcher, TextWithLogprobs
from proxy.reply import CallEnded, Content, Logprobs, Reasoning
from proxy.request import ToolCall

CALL = CallEnded(ToolCall("a", "f", "{}"))


def tokens(text):
    return Logprobs([Logprob(token, -1.0) for token in text.split("|")])


@pytest.mark.parametrize(
    ("steps", "matched"),
    [
        ([[Reasoning("so"), Content("so"), tokens("so|</think>|\n\n|so|<eos>")]], ["so"]),
        ([[tokens("</think>")], [Content("t"), tokens(" t")]], [" t"]),
        ([[Reasoning("a."), tokens("a|.\n")], [Reasoning("\nb"), Content("c"), tokens("b|</think>|c")]], ["c"]),
        ([[tokens("{")], [tokens("}")], [tokens("<eos>")], [Content("{}")]], ["{", "}"]),
        ([[Content("a"), tokens("a<")], [Content("<b"), tokens("b")]], ["a<", "b"]),
        ([[tokens("\ufffd")], [Content("🦩"), tokens("\ufffd")]], ["\ufffd", "\ufffd"]),
        ([[tokens("")], [Content("🦩"), tokens("🦩")]], ["", "🦩"]),
        ([[tokens("<call>|D|one")], [CALL, Content("Done"), tokens("</call>|Done")]], ["Done"]),
    ],
    ids=["one step", "trimmed", "held space", "held answer", "split token", "halves", "empty half", "after a call"],
)
def test_a_text_gets_its_own_tokens_whether_or_not_it_is_streamed(steps, matched):
    for writes in (steps, [[event for step in steps for event in step]]):
        matcher = LogprobMatcher()
        texts = [event for events in writes for event in matcher.attach(events) if isinstance(event, TextWithLogprobs)]
        assert [token["token"] for text in texts for token in text.logprobs] == matched


@pytest.mark.parametrize("seed", range(20))
def test_tokens_that_split_characters_are_matched_by_their_bytes(seed):
    random, text = Random(seed), "Il fait beau 🦩, très 晴れ."
    data = text.encode()
    cuts = [0, *sorted(random.sample(range(1, len(data)), 12)), len(data)]
    own = [data[start:end] for start, end in pairwise(cuts)]
    pieces = [b"so", b"</think>", b"\n\n", *own, b"<eos>"]
    step = Logprobs([Logprob(piece.decode(errors="replace"), -1.0, token_bytes=[list(piece)]) for piece in pieces])
    _, matched = LogprobMatcher().attach([Reasoning("so"), Content(text), step])
    assert [bytes(token["bytes"]) for token in matched.logprobs] == own
