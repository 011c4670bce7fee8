"""The event splitter, on streams that are built from known events and then cut and damaged at random."""

import json
import random

import pytest

from engine_adapter.errors import EngineError
from engine_adapter.wire.event_splitter import EventSplitter

LIMIT = 4096


def frames(pieces, limit=LIMIT):
    splitter = EventSplitter(limit)
    return [event for piece in pieces for event in splitter.feed(piece)] + splitter.close()


def cut(data, rng):
    places = sorted(rng.sample(range(1, len(data)), rng.randrange(len(data) // rng.choice([1, 3, 20]) or 1)))
    return [data[start:end] for start, end in zip([0, *places], [*places, len(data)], strict=True)]


def random_stream(rng):
    """Its events on the wire, and the payloads that they hold."""
    newline, wire, payloads = rng.choice([b"\n", b"\r\n", b"\r"]), [], []
    for _ in range(rng.randint(1, 8)):
        text = "".join(rng.choices(["a", "é", "🦩", "\n", "\r", "\u2028", "\x85", "data: ", ":", "{"], k=5))
        payload = json.dumps({"text": text}, ensure_ascii=False, indent=rng.choice([None, None, 0])).encode()
        field = rng.choice([b"data: ", b"data:"])
        lines = [field + line for line in payload.split(b"\n")]
        noise = rng.choice([b":", b": keep-alive", b"event: message", b"id: 7", b"retry: 10", None, None, None])
        if noise:
            lines.insert(rng.randrange(len(lines) + 1), noise)
        bare = b"\n" not in payload and rng.random() < 0.2
        wire.append(payload + newline if bare else newline.join([*lines, b"", b""]))
        payloads.append(payload)
    return wire, payloads


@pytest.mark.parametrize("seed", range(10))
def test_events_do_not_depend_on_the_cuts(seed):
    rng = random.Random(seed)
    for _ in range(100):
        wire, payloads = random_stream(rng)
        data = b"".join(wire)
        assert frames(wire) == frames([data]) == frames(cut(data, rng)) == payloads


@pytest.mark.parametrize("seed", range(10))
def test_noise_gives_the_same_events_or_the_same_refusal_however_it_is_cut(seed):
    def outcome(pieces):
        try:
            return frames(pieces, limit=40)
        except EngineError as error:
            return error.status

    rng = random.Random(seed)
    words = [
        b"data: {",
        b"data:",
        b"data: ",
        b"event: error",
        b"error: ",
        b"\n",
        b"\n",
        b"\r",
        b"\n\n",
        b"{",
        b":",
        b"\xff",
        b"abc",
    ]
    for _ in range(500):
        pieces = rng.choices(words, k=rng.randint(2, 25))
        data = b"".join(pieces)
        assert outcome([data]) == outcome(pieces) == outcome(cut(data, rng)), data


@pytest.mark.parametrize(
    ("data", "payloads"),
    [
        (b"\xef\xbb\xbfdata: {}\n\n", [b"{}"]),
        (b"data: {}\n\ndata: [DONE]", [b"{}", b"[DONE]"]),
        (b'data: {}\n\n{"error":"bare"}', [b"{}", b'{"error":"bare"}']),
        (b"event: error\ndata: Too busy\n\ndata: {}\n\n", [b'{"error":"Too busy"}', b"{}"]),
        (b"data:\n\n: ping\n\n\n", []),
    ],
)
def test_what_servers_really_send(data, payloads):
    assert frames([data]) == frames(bytes([byte]) for byte in data) == payloads


@pytest.mark.parametrize("piece", [b"x" * 100, b"data: x\n"], ids=["one line", "many lines"])
def test_an_endless_event_is_refused_at_the_limit(piece):
    splitter, fed = EventSplitter(LIMIT), 0
    with pytest.raises(EngineError, match=f"more than {LIMIT} bytes"):
        while fed < 2 * LIMIT:
            fed += len(piece)
            splitter.feed(piece)
    assert fed > LIMIT


def test_the_limit_is_on_an_event_and_not_on_a_read():
    assert len(frames([b"data: {}\n\n" * LIMIT])) == LIMIT
    with pytest.raises(EngineError):
        frames([b"data: {" + b" " * LIMIT + b"}\n\n"])
