"""Starts a real inference server, in which only the model is ours.

    with launch("vllm", JSON_CALLER) as server:
        server.play("<think>Easy.</think>Hello!")
        ...  # requests to server.url
        server.generations[0].prompt

Until `play` is called, vLLM and llama.cpp run the checkpoint's real weights, if the model has no template of ours.
"""

import subprocess
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pytest

from tests.engine_adapter.gguf_model import gguf_of
from tests.outside import ROOT
from tests.servers.models import CONTEXT_LENGTH, write_weightless, write_weightless_gguf
from tests.servers.player import Player, listening
from tests.servers.script import Vocabulary
from tests.serving import CLIENT, Child, environment, free_port

PLUGS = Path(__file__).with_name("plugs")
STAY_ON_THIS_MACHINE = {
    # Without an address, vLLM and SGLang open a socket to an outside host to learn their own.
    **dict.fromkeys(["VLLM_HOST_IP", "SGLANG_HOST_IP", "HOST_IP"], "127.0.0.1"),
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"], "1"),
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    "GLOO_SOCKET_IFNAME": "lo",
}


class Server(Child):
    """`home` is its working directory. It knows a weightless model by a relative path, so only a proxy that also
    runs in `home` finds the folder."""

    def __init__(self, name, model, folder, home, command, variables, player):
        self.name, self.model, self.folder, self.home, self._player = name, model, folder, home, player
        self.vocabulary = player.vocabulary
        port = free_port()
        command = ["env", "--chdir", home, *command, "--host", "127.0.0.1", "--port", port]
        super().__init__(command, port, environment(**{name: str(value) for name, value in variables.items()}))

    def play(self, *texts, delay=0.0):
        """Forget past generations, and give each new one the next of `texts`; the last repeats. A text may be a list
        of ids. `delay` is the seconds that a token takes. With no texts, the real model writes."""
        self._player.play(*texts, delay=delay)

    def recite(self, text):
        """As `play`, but cheap enough for a benchmark, with no grammar and no record of the tokens. A step takes
        the seconds in the server's variable RECITAL_STEP."""
        self._player.recite(text)

    @cached_property
    def model_id(self):
        return CLIENT.get(f"{self.url}/v1/models").json()["data"][0]["id"]

    @property
    def generations(self):
        """What the engine has seen since `play`."""
        return self._player.generations


@contextmanager
def launch(name, model, *flags, **variables):
    """`name` is one of SERVERS. `flags` are the server's own, and `variables` go into its environment."""
    package, command_of, own_variables = SERVERS[name]
    prefix = ROOT / ".tools" / package
    if not (prefix / ".ready").exists():
        pytest.skip(f"{package} is not installed; run tests/servers/setup.sh {package}")
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        is_weightless = model.template or package == "sglang"
        folder = write_weightless(model, home / "model") if is_weightless else model.download(weights=True)
        command = [*command_of(prefix, model, folder, home), *flags]
        variables = {
            **STAY_ON_THIS_MACHINE,
            **dict.fromkeys(["VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "SGLANG_CACHE_DIR"], prefix / "cache"),
            "OMP_NUM_THREADS": 1,
            "TOKENIZERS_PARALLELISM": "false",
            "PYTHONPATH": PLUGS,
            "PYTHONDONTWRITEBYTECODE": "",  # Otherwise every start compiles torch and the server again.
            "PLAYER_SOCKET": home / "player",
            **own_variables,
            **variables,
        }
        player = Player(Vocabulary(folder))
        with (
            listening(player, home / "player"),
            Server(name, model, folder, home, command, variables, player) as server,
        ):
            # SGLang's /health runs the model.
            yield server.wait_for("/v1/models" if package == "sglang" else "/health")


def _vllm(prefix, model, folder, home):
    parser = {"hermes": "hermes", "qwen-xml": "qwen3_coder"}[model.format]
    return [
        *(prefix / "bin" / "vllm", "serve", folder.name if model.template else model.source),
        *("--enforce-eager", "--max-model-len", CONTEXT_LENGTH),
        *("--enable-auto-tool-choice", "--tool-call-parser", parser),
        *(("--reasoning-parser", "qwen3") if model.reasons else ()),
    ]


def _sglang(prefix, model, folder, home):
    parser = {"hermes": "qwen", "qwen-xml": "qwen3_coder"}[model.format]
    return [
        *(prefix / "bin" / "python", PLUGS / "sglang_server.py", "--model-path", folder.name, "--load-format", "dummy"),
        *("--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
        *("--context-length", CONTEXT_LENGTH, "--max-total-tokens", 65536, "--max-running-requests", 64),
        *(
            "--disable-overlap-schedule",
            "--sleep-on-idle",
            "--skip-server-warmup",
            "--enable-metrics",
            "--tool-call-parser",
            parser,
        ),
        *(("--reasoning-parser", "qwen3") if model.reasons else ()),
    ]


def _llama_cpp(prefix, model, folder, home):
    shim = home / "shim.so"
    compiler = ["c++", "-std=c++17", "-shared", "-fPIC", "-I", prefix / "include"]
    subprocess.run([*compiler, PLUGS / "llama_shim.cpp", "-o", shim], check=True)
    # The loader would otherwise bind the shim to the system's C++ library, which may be too old for the server.
    preload = f"LD_PRELOAD={prefix / 'lib' / 'libstdc++.so.6'} {shim}"
    return [
        *(preload, prefix / "bin" / "llama-server"),
        *("--model", write_weightless_gguf(folder) if model.template else gguf_of(model.source)),
        *("--offline", "--no-warmup", "--threads", 1, "--ctx-size", CONTEXT_LENGTH),
    ]


SERVERS = {
    "vllm": ("vllm", _vllm, {"VLLM_USE_RUST_FRONTEND": 0}),
    "vllm-rust": ("vllm", _vllm, {"VLLM_USE_RUST_FRONTEND": 1}),
    "sglang": ("sglang", _sglang, {"SGLANG_USE_CPU_ENGINE": 1, "TORCHDYNAMO_DISABLE": 1}),
    "llama.cpp": ("llama.cpp", _llama_cpp, {}),
}
"""For each, its folder in .tools/, its command line and its environment."""
