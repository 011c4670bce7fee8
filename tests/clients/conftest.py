"""Runs third-party clients in a scratch home, where they can reach only the test's own servers."""

import asyncio
import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.outside import ROOT
from tests.scripted import hermes_tokenizer
from tests.serving import free_port

TOOLS = ROOT / ".tools"


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return hermes_tokenizer(tmp_path_factory.mktemp("hermes"))


@pytest.fixture
def home():
    """An empty home folder. Codex will not set up its helpers in one under the system's temporary folder."""
    if not (TOOLS / "clients-node").exists():
        pytest.skip("tests/clients/setup.sh has not been run")
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        yield Path(folder)


@pytest.fixture
def run_client(home, tmp_path):
    """Runs a client in a scratch folder, with none of the developer's keys or settings, and gives what it printed.

    Its proxy for every other host is a closed local port, so it can reach only the servers that the test started.
    """
    nowhere = f"http://127.0.0.1:{free_port()}"
    folders = [TOOLS / "clients-python/bin", TOOLS / "clients-node/node_modules/.bin", TOOLS / "nodejs/bin"]
    environment = {
        "PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]]),
        "HOME": str(home),
        "PWD": str(tmp_path),
        "HTTP_PROXY": nowhere,
        "HTTPS_PROXY": nowhere,
        "NO_PROXY": "127.0.0.1",
        "DO_NOT_TRACK": "1",
        "npm_config_offline": "true",
    }

    async def run(*command, given="", **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            *command, cwd=tmp_path, env=environment | variables, start_new_session=True, **pipes
        )
        try:
            output, errors = await asyncio.wait_for(process.communicate(given.encode()), 120)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, (output + errors).decode()
        return output.decode()

    return run
