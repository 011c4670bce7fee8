"""vLLM's own load generator."""

import json
import subprocess

import pytest

from tests.outside import ROOT
from tests.servers.comparison import ROUTES
from tests.servers.launch import PLUGS, STAY_ON_THIS_MACHINE
from tests.servers.models import JSON_CALLER
from tests.serving import environment

PROMPTS, OUTPUT_TOKENS = 12, 40


def counts_from(url, server, folder):
    command = [
        *(ROOT / ".tools" / "vllm" / "bin" / "vllm", "bench", "serve", "--base-url", url, "--ignore-eos"),
        *("--backend", "openai-chat", "--endpoint", "/v1/chat/completions"),
        *("--model", server.model_id, "--tokenizer", server.folder, "--dataset-name", "random", "--seed", 1),
        *("--num-prompts", PROMPTS, "--random-input-len", 200, "--random-output-len", OUTPUT_TOKENS),
        *("--save-result", "--save-detailed", "--result-dir", folder, "--result-filename", "result.json"),
    ]
    variables = environment(**STAY_ON_THIS_MACHINE, PYTHONPATH=str(PLUGS))
    subprocess.run(list(map(str, command)), env=variables, check=True, timeout=600)
    result = json.loads((folder / "result.json").read_text())
    return {name: result[name] for name in ("completed", "total_input_tokens", "total_output_tokens", "output_lens")}


@pytest.mark.slow
@pytest.mark.models(JSON_CALLER, servers=["vllm"])
def test_it_counts_the_same_tokens_under_ignore_eos(server, proxies, tmp_path):
    server.play("<think>\nEasy.\n</think>\n\nHello!")
    direct = counts_from(server.url, server, tmp_path)
    assert direct["output_lens"] == [OUTPUT_TOKENS] * PROMPTS
    for route in (ROUTES[1], ROUTES[2]):
        assert counts_from(proxies(route).url, server, tmp_path) == direct
    print(direct)
