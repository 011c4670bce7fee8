"""Tokenising in cached pieces and slices gives the tokenizer's own ids."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from parsers import Vocabulary
from proxy.errors import ApiError
from proxy.prompting.local_codec import LocalCodec
from tests.outside import SMALL_MODEL


def sentencepiece_like():
    letters = ["<unk>", "▁", *"abcs<>/|\n", "▁a", "<s", "<s>"]
    tokenizer = Tokenizer(models.BPE({t: id for id, t in enumerate(letters)}, [("▁", "a"), ("<", "s"), ("<s", ">")]))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokens = [AddedToken("<s>", normalized=True), AddedToken("</s>", lstrip=True), AddedToken("<|a|>", rstrip=True)]
    tokenizer.add_special_tokens(tokens)
    return tokenizer


@pytest.mark.parametrize("make", [sentencepiece_like, lambda: Tokenizer.from_pretrained(SMALL_MODEL)])
async def test_remembered_pieces_give_the_tokenizers_own_ids(make):
    tokenizer, rng = make(), random.Random(7)
    codec = LocalCodec(tokenizer, (), "", ())
    parts = ["a", " a", "bc ", "\n", " ", *(token.content for token in tokenizer.get_added_tokens_decoder().values())]
    for _ in range(300):
        text = "".join(rng.choices(parts[:8], k=rng.randrange(12)))
        assert await codec.encode(text, {}) == tokenizer.encode(text, add_special_tokens=False).ids, text


@pytest.mark.parametrize("make", [sentencepiece_like, lambda: Tokenizer.from_pretrained(SMALL_MODEL)])
async def test_a_long_text_is_tokenised_in_slices_to_the_same_ids(make):
    tokenizer, rng = make(), random.Random(9)
    codec = LocalCodec(tokenizer, (), "", ())
    text = "".join(rng.choices(["a", " a", "bc ", "\n", "\n\n", "  ", "cab"], k=120_000))
    assert await codec.encode(text, {}) == tokenizer.encode(text, add_special_tokens=False).ids
    shield, control = codec.shield, next(iter(tokenizer.get_added_tokens_decoder().items()))
    hostile = await codec.encode(shield(control[1].content * 20_000), {})
    assert control[0] not in hostile and tokenizer.decode(hostile) == control[1].content * 20_000
    with pytest.raises(ApiError, match="too long: about"):
        await codec.encode(text * 100, {}, max_tokens=1000)


async def test_neither_a_normaliser_nor_a_merge_makes_a_control_token():
    tokenizer = sentencepiece_like()
    codec = LocalCodec(tokenizer, (), "", ())
    shield = codec.shield
    for text in ("a<s>b", "a\uff1cs\uff1eb"):
        ids = await codec.encode("<s>" + shield(text), {})
        assert [tokenizer.id_to_token(id) for id in ids] == ["<s>", "a", "<", "s", ">", "b"]
    assert codec.vocabulary == Vocabulary()


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_text_that_continues_a_prompt_gets_no_leading_space(depth):
    settings = json.loads(sentencepiece_like().to_str())
    for _ in range(depth):
        settings["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [settings["pre_tokenizer"]]}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    codec = LocalCodec(tokenizer, (), "", ())
    assert await codec.encode("a", {}, continues=True) == [tokenizer.token_to_id("a")]
    assert await codec.encode("a", {}) == [tokenizer.token_to_id("▁a")]
