"""A SentencePiece-style vocabulary: a space before each word, bytes for the rest, and whitespace as added tokens."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from engine_adapter.detokenizer import MAX_HELD_TOKENS
from engine_adapter.local.constraints.grammars import compile_grammar
from engine_adapter.local.constraints.vocabulary import ModelVocabulary
from engine_adapter.local.http.choice_writer import ChoiceWriter
from engine_adapter.local.http.protocol import CompletionRequest
from engine_adapter.local.sequence import SequenceUpdate

PIECES = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]


@pytest.fixture(params=["normalizer", "pre-tokenizer"])
def tokenizer(request):
    vocab = {piece: id for id, piece in enumerate(PIECES)}
    built = Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], unk_token="<unk>", byte_fallback=True))
    if request.param == "normalizer":
        built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    built.decoder = decoders.Sequence(steps)
    built.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "[CALL]")])
    return built


def texts(tokenizer, pieces):
    choice = ChoiceWriter(0, CompletionRequest(prompt=[1]), tokenizer)
    return [choice.render(SequenceUpdate(None, [tokenizer.token_to_id(piece)]))["text"] for piece in pieces]


def test_the_first_word_keeps_its_space_and_a_stray_byte_spoils_nothing_else(tokenizer):
    assert texts(tokenizer, ["▁a", "<0xC3>", "<0xA9>", "<0xFF>", "b"]) == [" a", "", "é", "", "\ufffdb"]
    assert texts(tokenizer, ["<0xFF>"] * MAX_HELD_TOKENS)[-1] == "\ufffd" * MAX_HELD_TOKENS


def test_forced_text_gains_no_space_and_uses_added_whitespace_but_no_other_added_token(tokenizer):
    vocabulary, call = ModelVocabulary(tokenizer, tokenizer.get_vocab_size()), tokenizer.token_to_id("[CALL]")
    matcher = compile_grammar(f'start: "ab a\\n\\n[CALL]é" <[{call}]>', vocabulary.for_grammars)
    *forced, last = matcher.compute_ff_tokens()
    assert last == call and call not in forced
    assert [tokenizer.id_to_token(id) for id in forced[:3]] == ["ab", "▁a", "\n\n"]
    assert tokenizer.decode(forced) == "ab a\n\n[CALL]é"
