"""The engine as a real child process."""

import asyncio
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import pytest

from engine_adapter.errors import EngineError
from engine_adapter.local import supervisor as supervisor_module
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.serve import serve_engine
from engine_adapter.local.supervisor import Supervisor
from tests.engine_adapter.local import tiny

PARENT = """
import asyncio, signal, sys
from engine_adapter.local import serve
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.supervisor import Supervisor

async def main():
    supervisor = Supervisor(EngineOptions(model=sys.argv[1], device="cpu"))
    await supervisor.start()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: print("draining", flush=True))
    print(supervisor.process.pid, supervisor.socket, "torch" in sys.modules, flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def one_thread_in_children(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def connect(path):
    return aiohttp.ClientSession("http://engine", connector=aiohttp.UnixConnector(path))


async def serves(path):
    try:
        async with connect(path) as session:
            return (await session.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})).ok
    except aiohttp.ClientError:
        return False


async def test_a_crash_breaks_its_streams_and_the_engine_comes_back(llama, caplog):
    supervisor = Supervisor(tiny.options(llama, draft_tokens=0))
    await supervisor.start()
    try:
        folder, first = Path(supervisor.socket).parent, supervisor.process
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        async with connect(supervisor.socket) as session:
            body = {"prompt": "a", "stream": True, "ignore_eos": True, "n": 8}
            response = await session.post("/v1/completions", json=body)
            first.kill()
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
        async with asyncio.timeout(120):
            while not await serves(supervisor.socket):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        assert "killed by signal 9" in caplog.text
    finally:
        await supervisor.stop()
    assert supervisor.process is not first and supervisor.process.returncode is not None
    assert not folder.exists()


async def test_restarts_back_off_up_to_a_limit(llama, monkeypatch):
    supervisor, delays = Supervisor(tiny.options(llama)), []

    async def crash():
        return "The engine exited with status 1."

    async def fail_every_other_time():
        if len(delays) % 2:
            raise EngineError(500, "Out of memory.")

    async def sleep(delay):
        delays.append(delay)
        if len(delays) == 9:
            raise asyncio.CancelledError

    monkeypatch.setattr(supervisor, "_read_reports", crash)
    monkeypatch.setattr(supervisor, "_launch", fail_every_other_time)
    monkeypatch.setattr(supervisor_module.asyncio, "sleep", sleep)
    await supervisor.start()
    await asyncio.wait([supervisor._watch])
    await supervisor.stop()
    assert delays == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]


def test_the_child_outlives_signals_to_the_group_but_not_a_killed_parent(llama):
    command = [sys.executable, "-c", PARENT, str(llama)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as parent:
        try:
            pid, path, imported_torch = parent.stdout.readline().split()
            child = psutil.Process(int(pid))
            assert imported_torch == "False"
            for number in (signal.SIGINT, signal.SIGTERM):
                os.killpg(parent.pid, number)
                assert parent.stdout.readline() == "draining\n"
                assert asyncio.run(serves(path))
        finally:
            parent.kill()
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 10
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert not Path(path).parent.exists()


@pytest.mark.parametrize(
    ("name", "cause"), [("{}", "no config.json"), ("{}/absent", "no such folder"), ("no/such-model", "no such folder")]
)
async def test_a_wrong_model_is_one_line(tmp_path, monkeypatch, capfd, name, cause):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    supervisor = Supervisor(tiny.options(name.format(tmp_path)))
    with pytest.raises(EngineError, match=rf"^Cannot load [^\n]*{cause}[^\n]*$"):
        await supervisor.start()
    assert capfd.readouterr() == ("", "")
    assert not Path(supervisor.socket).parent.exists()


def test_a_busy_port_is_one_line(llama):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="Address already in use"):
        serve_engine(tiny.options(llama), *taken.getsockname())


async def test_the_child_is_sent_no_setting_of_the_proxy():
    class Settings(EngineOptions):
        api_key: str = "secret"

    supervisor = Supervisor(Settings())
    await supervisor.stop()
    assert "secret" not in supervisor._options
