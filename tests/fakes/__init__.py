"""Scripted inference servers. Each follows its real server's wire format, traps included.

    folder = build_tokenizer(tmp_path, markers=["<tool_call>", "</tool_call>"])
    async with FakeVllm(folder) as fake:  # or `with fake.in_thread():`, for a client that blocks
        fake.script("Hello", Script("Cut off", per_chunk=ALL, finish="length"))
        ...  # point the proxy at fake.url
        assert fake.generations[0].prompt.endswith("assistant\\n")

See `Script` for what a reply can do, and `FakeServer` for what a server records.
"""

from tests.fakes.llamacpp import FakeLlamaCpp
from tests.fakes.ollama import FakeOllama
from tests.fakes.openai import FakeOpenAi
from tests.fakes.ovms import FakeOvms
from tests.fakes.script import ALL, Refusal, Script
from tests.fakes.sglang import FakeSglang
from tests.fakes.vllm import FakeBundled, FakeMinimal, FakeTensorRt, FakeVllm
from tests.fakes.vocabulary import CHATML, HERMES, Vocabulary, build_tokenizer

__all__ = [
    "ALL",
    "CHATML",
    "HERMES",
    "FakeBundled",
    "FakeLlamaCpp",
    "FakeMinimal",
    "FakeOllama",
    "FakeOpenAi",
    "FakeOvms",
    "FakeSglang",
    "FakeTensorRt",
    "FakeVllm",
    "Refusal",
    "Script",
    "Vocabulary",
    "build_tokenizer",
]
