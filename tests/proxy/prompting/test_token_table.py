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
def vocabulary(hermes_folder):
    return Vocabulary(hermes_folder)


async def texts_of(vocabulary, refuses=False):
    async def decode(ids):
        if refuses and max(ids) >= vocabulary.tokenizer.get_vocab_size():
            raise EngineError(400, "Out of vocabulary")
        return vocabulary.decode(ids)

    return await token_texts(decode, vocabulary.eos, vocabulary.eos_id)


@pytest.mark.parametrize("refuses", [False, True], ids=["skips", "refuses"])
async def test_every_token_is_learnt_whatever_the_server_does_past_the_last(vocabulary, refuses):
    texts, size = await texts_of(vocabulary, refuses), vocabulary.tokenizer.get_vocab_size()
    assert texts[:size] == [
        text.replace("\ufffd", "") and text for text in (vocabulary.decode([id]) for id in range(size))
    ]
    assert not any(texts[size:])


async def test_an_outage_is_not_taken_for_the_end_of_the_vocabulary():
    async def decode(ids):
        raise EngineError(503, "Busy")

    with pytest.raises(EngineError):
        await token_texts(decode, "</s>", 2)


async def test_each_whole_token_gets_the_text_that_the_tokenizer_gives_it(vocabulary):
    texts, chance = await texts_of(vocabulary), random.Random(13)
    markers = {vocabulary.special[text]: text for text in ("<think>", "</think>")}
    detokenizer = ServerDetokenizer(markers, TokenTable(texts, vocabulary.special))
    for _ in range(300):
        text = "".join(chance.choices(WORDS, k=chance.randint(2, 12)))
        ids = vocabulary.encode(text)
        shared = detokenizer.texts(Step(text, ids))
        assert "".join(shared) == "".join(detokenizer.split(text)) == text
        assert [each for id, each in zip(ids, shared, strict=True) if texts[id]] == [
            texts[id] for id in ids if texts[id]
        ]
        assert [each for each in detokenizer.split(text) if each in vocabulary.special] == [
            texts[id] for id in ids if texts[id] in vocabulary.special
        ]


async def test_a_chat_routes_ids_give_the_text_that_its_parser_hid(vocabulary):
    text, asked = "<think>Hi é🦩 é</think>Yes", []

    async def parsed():
        for id in vocabulary.encode(text):
            yield [Step("", [id], parsed=True, reasoning="?")]
        yield [Step("late", parsed=True), End("stop")]

    async def decode(ids):
        asked.append(tuple(ids))
        return vocabulary.decode(ids)

    table = TokenTable(await texts_of(vocabulary), vocabulary.special)
    *steps, end = [item async for items in table.with_raw_text(parsed(), decode) for item in items]
    assert ("".join(step.text for step in steps), end) == (text, End("stop"))
    assert not any(step.parsed or step.reasoning for step in steps) and len(asked) == len(set(asked))
