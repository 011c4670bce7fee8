"""Decoding token by token gives the same text as decoding all at once, and never half a character."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine_adapter.detokenizer import MAX_HELD_TOKENS, PARTIAL_CHARACTER, IncrementalDetokenizer, TokenDecoder
from tests.fakes import Vocabulary


@pytest.fixture
def byte_level(hermes_folder):
    """A tokenizer in GPT-2's style."""
    return Vocabulary(hermes_folder).tokenizer


@pytest.fixture
def byte_fallback():
    """A tokenizer in SentencePiece's style. Its decoder drops the space before a text's first word."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(params=["byte_level", "byte_fallback"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def texts_of(decoder, ids):
    stream = IncrementalDetokenizer(decoder)
    return [stream.add(id) for id in ids]


def test_a_character_is_held_until_its_last_byte(tokenizer):
    assert texts_of(TokenDecoder(tokenizer), ids_of(tokenizer, "🦩b")) == ["", "", "", "🦩", "b"]


def test_the_space_before_the_first_word_is_kept(tokenizer):
    assert "".join(texts_of(TokenDecoder(tokenizer), ids_of(tokenizer, " a"))) == " a"


def test_a_stream_that_ends_inside_a_character_still_holds_its_bytes(tokenizer):
    stream, ids = IncrementalDetokenizer(TokenDecoder(tokenizer)), ids_of(tokenizer, "🦩")[:2]
    assert [stream.add(id) for id in ids] == ["", ""]
    assert (stream.held, set(stream.held_text())) == (ids, {PARTIAL_CHARACTER})


def test_a_stray_byte_does_not_change_the_character_before_it(tokenizer):
    stray = ids_of(tokenizer, "🦩")[-1]
    ids = [*ids_of(tokenizer, "é"), stray, *ids_of(tokenizer, "b")]
    assert "".join(texts_of(TokenDecoder(tokenizer), ids)) == f"é{PARTIAL_CHARACTER}b"


def test_bytes_that_never_make_a_character_are_not_held_for_ever(tokenizer):
    stray = ids_of(tokenizer, "🦩")[-1]
    *held, last = texts_of(TokenDecoder(tokenizer), [stray] * MAX_HELD_TOKENS)
    assert (set(held), last) == ({""}, PARTIAL_CHARACTER * MAX_HELD_TOKENS)


@pytest.mark.parametrize(("skips", "expected"), [(False, "a<think>b"), (True, "ab")])
def test_special_tokens_are_skipped_only_on_request(byte_level, skips, expected):
    decoder = TokenDecoder(byte_level, skip_special_tokens=skips)
    assert "".join(texts_of(decoder, ids_of(byte_level, "a<think>b"))) == expected


def test_random_texts_come_back_whole_from_streams_that_share_a_decoder(tokenizer):
    rng, decoder = random.Random(1), TokenDecoder(tokenizer)
    for _ in range(300):
        text = "".join(rng.choices(["a", " a", "b", " ", "\n", "é", "模", "🦩", "Hello"], k=rng.randrange(12)))
        assert "".join(texts_of(decoder, ids_of(tokenizer, text))) == text
    assert decoder.known and not any(PARTIAL_CHARACTER in text for text in decoder.known.values())
