"""The proxy's CPU for one request of each kind, at a large size and at ten times that.

Each request is sent twice: new to the proxy, and then again, as the most of an agent's next turn is.
"""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.bench.scale_workloads import WORKLOADS
from tests.bench.table import print_table
from tests.fakes import HERMES, FakeBundled, FakeLlamaCpp, FakeVllm
from tests.outside import SMALL_MODEL
from tests.scripted import MARKERS
from tests.serving import CLIENT, child

MODES = {
    "bundled": (FakeBundled, []),
    "vLLM": (FakeVllm, []),
    "llama.cpp": (FakeLlamaCpp, []),
    "chat mode": (FakeVllm, ["--mode", "chat"]),
}


def model_folder(folder, template=HERMES, markers=MARKERS):
    """A real vocabulary, with a template that knows tools and reasoning."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMALL_MODEL, "tokenizer.json"))
    tokenizer.add_tokens(markers)
    tokenizer.save(f"{folder}/tokenizer.json")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def serving(folder, mode):
    fake, flags = MODES[mode]
    with (
        fake(folder, context_length=10**7).in_thread() as engine,
        child("serve", "--upstream", engine.url, *flags) as proxy,
    ):
        yield engine, proxy


def milliseconds(engine, proxy, work):
    engine.script(*filter(None, [work.script, work.retry]))
    engine.requests.clear()
    engine.generations.clear()
    before = proxy.cpu_seconds()
    reply = CLIENT.post(proxy.url + work.path, json=work.body, timeout=600)
    spent = proxy.cpu_seconds() - before
    assert reply.is_success and work.expected in reply.text, reply.text[-1000:]
    return spent * 1000


def row(engine, proxy, workload):
    milliseconds(engine, proxy, workload.make(2))
    small, large = (workload.make(size) for size in (workload.size, workload.size * 10))
    return [milliseconds(engine, proxy, work) for work in (small, large, large)]


def main():
    with tempfile.TemporaryDirectory() as folder:
        model_folder(folder)
        for mode in MODES:
            with serving(folder, mode) as (engine, proxy):
                rows = [[each.name, each.size, *row(engine, proxy, each)] for each in WORKLOADS]
            print_table(f"CPU a request, ms: {mode}", ["request", "size", "new", "ten times", "ten times, again"], rows)


if __name__ == "__main__":
    main()
