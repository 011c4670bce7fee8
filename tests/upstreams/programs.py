"""Running the servers that setup.sh installs, on this machine only, and sending one request to them or the proxy."""

import pytest

from tests.outside import ROOT
from tests.servers.launch import STAY_ON_THIS_MACHINE
from tests.serving import CLIENT, Child, environment

HELLO = [{"role": "user", "content": "Hello"}]


def start(package, program, *arguments, home, port=0, **variables):
    """Runs in `home`, which is also its HOME."""
    prefix = ROOT / ".tools" / package
    if not (prefix / ".ready").exists():
        pytest.skip(f"{package} is not installed; run tests/upstreams/setup.sh")
    variables = {**STAY_ON_THIS_MACHINE, "HOME": home, "OMP_NUM_THREADS": 1, **variables}
    command = ["env", "--chdir", home, prefix / "bin" / program, *arguments]
    return Child(command, port, environment(**{name: str(value) for name, value in variables.items()}))


def chat(server, headers=None, **fields):
    body = {"messages": HELLO, "temperature": 0, **fields}
    return CLIENT.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=120)


def gist(response):
    """The part of a reply that must be the same directly and through the proxy."""
    if not response.is_success:
        return response.status_code
    reply = response.json()
    choice = reply["choices"][0]
    message = {key: choice["message"].get(key) or None for key in ("content", "reasoning", "reasoning_content")}
    calls = [call["function"]["name"] for call in choice["message"].get("tool_calls") or ()]
    return {"model": reply["model"], "finish": choice["finish_reason"], "calls": calls, **message}
