"""A scripted model. It wants to write one text, and ranks the tokens by how near each keeps it to that text.

It never sees a grammar. The server's own mask takes the best token that it allows, and the model goes on from there.
"""

import json
import re
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

ASSISTANT_HEADER = re.compile(rb"<\|im_start\|>assistant\n|<\|start_of_role\|>assistant<\|end_of_role\|>")
TAG = re.compile(rb"<(/?)([a-z_]+)[^<>\s]*>")
CLOSERS = b'"}]:,1{'
"""Taking the first of these that a JSON grammar allows soon ends any value."""
LOOKAHEAD = 64
"""The most bytes of its text that the model gives up at once."""
LONGEST_TOKEN = 16


class Vocabulary:
    """A byte-level tokenizer, with each token's bytes."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        end = json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"]
        self.end = end[0] if isinstance(end, list) else end
        self.added = {id: token.content.encode() for id, token in self.tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def pieces(self):
        byte_of = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        ordinary = self.tokenizer.get_vocab(with_added_tokens=False)
        return {id: text.translate(byte_of).encode("latin-1") for text, id in ordinary.items()} | self.added

    @cached_property
    def ids(self):
        return {piece: id for id, piece in self.pieces.items()}

    @cached_property
    def last_resorts(self):
        """Whitespace comes last, since a grammar may allow it for ever."""
        tags = [piece for piece in self.added.values() if TAG.fullmatch(piece)]
        single_bytes = [bytes([byte]) for byte in (*range(0x21, 0x100), *b"\n ")]
        return [self.ids[piece] for piece in (*(bytes([byte]) for byte in CLOSERS), *tags, *single_bytes)]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def join(self, ids):
        return b"".join(self.pieces[id] for id in ids)

    def beginnings(self, text):
        """The tokens that `text` begins with, the longest first."""
        sizes = range(min(len(text), LONGEST_TOKEN), 0, -1)
        return [self.ids[text[:size]] for size in sizes if text[:size] in self.ids]


class Script:
    """One generation of the scripted model. `wanted` is a text, or its token ids."""

    def __init__(self, vocabulary, wanted, prompt):
        self.vocabulary = vocabulary
        ids = vocabulary.encode(wanted) if isinstance(wanted, str) else wanted
        self.text = vocabulary.join(ids)
        starts = accumulate((len(vocabulary.pieces[id]) for id in ids), initial=0)
        self.own_tokens = dict(zip(starts, ids, strict=False))
        *earlier, last = ASSISTANT_HEADER.split(vocabulary.join(prompt))
        self.turn = last if earlier else b""
        self.position = resume_at(self.text, self.turn)
        self.position_after = {}

    def ranking(self):
        """Token ids, the most wanted first: the text's next bytes, then later ones, then ways to end."""
        vocabulary, self.position_after = self.vocabulary, {}
        for start in range(self.position, min(self.position + LOOKAHEAD, len(self.text))):
            own = [self.own_tokens[start]] if start in self.own_tokens else []
            for id in own + vocabulary.beginnings(self.text[start : start + LONGEST_TOKEN]):
                piece = vocabulary.pieces[id]
                if start == self.position or not piece.isspace():
                    self.position_after.setdefault(id, start + len(piece))
        endings = [vocabulary.end, *vocabulary.beginnings(rest_of_closing_tag(self.turn)), *vocabulary.last_resorts]
        return list(dict.fromkeys([*self.position_after, *endings]))

    def wrote(self, id):
        self.turn += self.vocabulary.pieces.get(id, b"")
        self.position = self.position_after.get(id, self.position)


def resume_at(text, turn):
    """Where in `text` a model goes on, when the prompt already holds `turn`. Whitespace may differ.

    It finds the longest end of `turn` that the text begins with, or that starts with a tag and is anywhere in the text.
    """
    cuts = sorted({0, *(edge for tag in TAG.finditer(turn) for edge in tag.span())})
    for cut in cuts:
        if not (tail := b"".join(turn[cut:].split())):
            break
        pattern = re.compile(b"".join(rb"\s*" + re.escape(bytes([byte])) for byte in tail))
        if found := pattern.search(text) if TAG.match(tail) else pattern.match(text):
            rest, space = text[found.end() :], turn[len(turn.rstrip()) :]
            return len(text) - len(rest.removeprefix(space) if rest.startswith(space) else rest.lstrip())
    return 0


def rest_of_closing_tag(turn):
    """What is still to be written of the innermost tag's closer, once any JSON in it is closed."""
    open_tags, outside_strings = [], re.sub(rb'"[^"]*"', b"", turn)
    for slash, name in TAG.findall(outside_strings):
        if not slash:
            open_tags.append(name)
        elif name in open_tags:
            open_tags.remove(name)
    if not open_tags or outside_strings.count(b"{") > outside_strings.count(b"}"):
        return b""
    closer = b"\n</%s>" % open_tags[-1]
    return closer[max(size for size in range(len(closer)) if turn.endswith(closer[:size])) :]
