"""With no tokenizer files, a step of several tokens is still read token by token."""

import random

import pytest

from engine_adapter.contract import End, Step
from engine_adapter.errors import EngineError
from proxy.prompting.detokenizers import ServerDetokenizer
from proxy.prompting.token_table import TokenTable, token_texts
from tests.fakes import Vocabulary

WORDS = ["Hello", " the", " weather", " ", "\n\n", "<think>", "</think>", "<|im_start|>", "é", " 🦩", "<", '{"']


@pytest.fixture
def words(hermes_folder):
    return Vocabulary(hermes_folder)


async def texts_of(words, refuses=False):
    async def decode(ids):
        if refuses and max(ids) >= words.tokenizer.get_vocab_size():
            raise EngineError(400, "Out of vocabulary")
        return words.decode(ids)

    return await token_texts(decode, words.eos, words.eos_id)


@pytest.mark.parametrize("refuses", [False, True], ids=["skips", "refuses"])
async def test_every_token_is_learnt_whatever_the_server_does_past_the_last(words, refuses):
    texts, size = await texts_of(words, refuses), words.tokenizer.get_vocab_size()
    assert texts[:size] == [text.replace("\ufffd", "") and text for text in (words.decode([id]) for id in range(size))]
    assert not any(texts[size:])


async def test_an_outage_is_not_taken_for_the_end_of_the_vocabulary():
    async def decode(ids):
        raise EngineError(503, "Busy")

    with pytest.raises(EngineError):
        await token_texts(decode, "</s>", 2)


async def test_each_whole_token_gets_the_text_that_the_tokenizer_gives_it(words):
    texts, chance = await texts_of(words), random.Random(13)
    markers = {words.special[text]: text for text in ("<think>", "</think>")}
    detokenizer = ServerDetokenizer(markers, TokenTable(texts, words.special))
    for _ in range(300):
        text = "".join(chance.choices(WORDS, k=chance.randint(2, 12)))
        ids = words.encode(text)
        shared = detokenizer.texts(Step(text, ids))
        assert "".join(shared) == "".join(detokenizer.split(text)) == text
        assert [each for id, each in zip(ids, shared, strict=True) if texts[id]] == [
            texts[id] for id in ids if texts[id]
        ]
        assert [each for each in detokenizer.split(text) if each in words.special] == [
            texts[id] for id in ids if texts[id] in words.special
        ]


async def test_a_chat_routes_ids_give_the_text_that_its_parser_hid(words):
    text, asked = "<think>Hi é🦩 é</think>Yes", []

    async def parsed():
        for id in words.encode(text):
            yield [Step("", [id], parsed=True, reasoning="?")]
        yield [Step("late", parsed=True), End("stop")]

    async def decode(ids):
        asked.append(tuple(ids))
        return words.decode(ids)

    table = TokenTable(await texts_of(words), words.special)
    *steps, end = [item async for items in table.with_raw_text(parsed(), decode) for item in items]
    assert ("".join(step.text for step in steps), end) == (text, End("stop"))
    assert not any(step.parsed or step.reasoning for step in steps) and len(asked) == len(set(asked))
