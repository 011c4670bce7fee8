"""Parser CPU per token, one token a `feed`, beside transformers' `ResponseParser`.

The tokenizer is SmolLM2's with each format's markers added. Times are process time with the garbage collector off,
best of several runs. They include the closing flush and the events, and exclude opening a session.
"""

import argparse
import gc
import inspect
import json
import time

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers.utils.chat_parsing import ResponseParser

import parsers
from parsers.format_markers import markers_of
from parsers.writing.layout import answer_span, reasoning_span, write_calls
from proxy.prompting.server_codec import token_shapes
from tests.bench.table import print_table
from tests.outside import SMALL_MODEL
from tests.parsers.support import tool

TOOLS = [tool("write_file", ["path", "content"], path="string", content="string")]
ROUNDS = 25
COLUMNS = ["plain", "thought", "code 2000", "code 20000"]
PROSE = inspect.getdoc(json) + " ".join(filter(None, (inspect.getdoc(each) for each in vars(argparse).values())))
CODE = inspect.getsource(argparse)
LOOKALIKES = 'if a<b: print("<tool <param </p <|x [TOOL <｜ {x} to=")\n' * 4000

THINK = {"open": "<think>", "close": "</think>", "content": "text"}
NAMED_CALL = {"name": "{name}", "arguments": "{content}"}
TEXT = {"content": "text"}
PEER_TEMPLATES = {
    "hermes": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
    "deepseek-v31": {
        "open_pattern": r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?P<name>\w+)<｜tool▁sep｜>",
        "close": "<｜tool▁call▁end｜>",
        "repeats": True,
        "transform": NAMED_CALL,
        "content": "json",
    },
    "qwen-xml": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
        "close": "</tool_call>",
        "repeats": True,
        "transform": NAMED_CALL,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"},
    },
}


class Workloads:
    def __init__(self, format):
        self.format, self.tokenizer = format, Tokenizer.from_pretrained(SMALL_MODEL)
        self.tokenizer.add_tokens(sorted({shape for text in markers_of(format).texts for shape in token_shapes(text)}))

    def tokens(self, text):
        stream = DecodeStream(skip_special_tokens=False)
        return [piece for id in self.tokenizer.encode(text).ids if (piece := stream.step(self.tokenizer, id))]

    def first(self, text, count):
        return "".join(self.tokens(text[: count * 8])[:count])

    def call(self, content):
        return write_calls(self.format, [("write_file", {"path": "a.py", "content": content})])

    def all(self):
        span, opener = reasoning_span(self.format), answer_span(self.format).opener
        texts = {"plain": opener + self.first(PROSE, 2000)}
        if self.format.calls:
            texts["thought"] = span.opener + self.first(PROSE, 500) + span.closer + self.call(self.first(PROSE, 30))
            for size in (2000, 20_000):
                texts[f"code {size}"] = self.call(self.first(CODE, size))
                texts[f"lookalike value {size}"] = self.call(self.first(LOOKALIKES, size))
                texts[f"lookalike text {size}"] = opener + self.first(LOOKALIKES, size)
        return {name: self.tokens(text) for name, text in texts.items()}


def microseconds(start, tokens):
    feed, finalize = start()
    gc.disable()
    began = time.process_time()
    for token in tokens:
        feed(token)
    finalize()
    spent = time.process_time() - began
    gc.enable()
    return spent / len(tokens) * 1e6


def best_of_rounds(cells):
    """A round times every cell once, so that a slow spell of the machine falls on all of them alike."""
    rounds = [[microseconds(*cell) for cell in cells.values()] for _ in range(ROUNDS)]
    return dict(zip(cells, map(min, zip(*rounds, strict=True)), strict=True))


def ours(format, live):
    def start():
        session = parsers.open_session(format, TOOLS, is_live=lambda name: live)
        return session.feed, session.finalize

    return start


def peer(name):
    fields = {"thinking": THINK, "tool_calls": PEER_TEMPLATES[name], "content": TEXT}

    def start():
        parser = ResponseParser({"start_anchor": "assistant\n", "fields": fields}, prefix="assistant\n")
        return parser.feed, parser.finalize

    return start


def cells_of(name, format):
    for workload, tokens in Workloads(format).all().items():
        session = parsers.open_session(format, TOOLS)
        message = parsers.collect([e for token in tokens for e in session.feed(token)] + session.finalize())
        assert bool(message["tool_calls"]) == (workload != "plain" and "text" not in workload), (name, workload)
        yield (name, "held", workload), (ours(format, False), tokens)
        if workload in COLUMNS[2:]:
            yield (name, "live", workload), (ours(format, True), tokens)
        if workload in COLUMNS and name in PEER_TEMPLATES:
            yield (name, "peer", workload), (peer(name), tokens)


def main():
    best = best_of_rounds(dict(cell for each in parsers.FORMATS.items() for cell in cells_of(*each)))
    rows, growth = [], []

    def costs(name, side, workloads):
        return [best.get((name, side, workload), "") for workload in workloads]

    for name, format in parsers.FORMATS.items():
        rows.append([name, *costs(name, "held", COLUMNS), *costs(name, "live", COLUMNS[2:])])
        if name in PEER_TEMPLATES:
            rows.append(["  transformers", *costs(name, "peer", COLUMNS), "", ""])
        if format.calls:
            kinds = ("code", "lookalike value", "lookalike text")
            short, long = (costs(name, "held", [f"{kind} {size}" for kind in kinds]) for size in (2000, 20_000))
            growth.append([name, *(large / small for small, large in zip(short, long, strict=True)), *long[1:]])
    header = ["format", "plain text", "reasoning, call", "argument 2,000", "20,000", "live 2,000", "live 20,000"]
    print_table("Parser: µs a token", header, rows, keep_as="parser")
    header = ["format", "code", "lookalikes in a value", "lookalikes in text", "µs in a value", "µs in text"]
    print_table("Parser: cost of a token at 20,000 over its cost at 2,000", header, growth)


if __name__ == "__main__":
    main()
