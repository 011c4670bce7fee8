"""The whole proxy, for end-to-end tests: on the test's own event loop, or as a child process."""

import asyncio
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from proxy.server.lifecycle import serving
from proxy.settings import Settings

TOKENSIEVE = str(Path(sys.executable).with_name("tokensieve"))
CLIENT = httpx.Client(trust_env=False)


@asynccontextmanager
async def in_process(**settings):
    """Gives the URL, without /v1. Requests may be sent at once; /readyz may take a moment."""
    given = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    async with serving(Settings(**{"port": 0, "grace_period": 0, **given})) as url:
        yield url


async def until(condition, seconds=10):
    """Wait for a condition, which may be a coroutine function."""
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if await result if asyncio.iscoroutine(result) else result:
                return
            await asyncio.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(**variables):
    """Ours, without any setting that the developer has exported."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TOKENSIEVE_")} | variables


def without_torch(folder):
    """The `tokensieve` command, in an environment that has all of our packages but those of the engine extra."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(("torch", "functorch", "triton")):
            (packages / package.name).symlink_to(package)
    return [Path(folder, "bin", "python"), TOKENSIEVE]


def samples(text, summed_over=("model",)):
    """A metrics page as {'name{label=value}': number}."""
    found = {}
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            name += "".join(f"{{{key}={labels[key]}}}" for key in sorted(labels) if key not in summed_over)
            found[name] = found.get(name, 0) + value
    return found


def children_of(pid):
    return [
        int(each) for task in Path(f"/proc/{pid}/task").iterdir() for each in (task / "children").read_text().split()
    ]


def cpu_seconds_of(pid):
    """Of all its threads, to the nanosecond."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def megabytes_of(pid, field="VmRSS"):
    """VmHWM is the peak."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


class Child(subprocess.Popen):
    """A server process. `output()` is all that it has printed."""

    def __init__(self, command, port, env=None):
        self.url = f"http://127.0.0.1:{port}"
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(list(map(str, command)), env=env, stdout=self._output, stderr=subprocess.STDOUT)

    def __exit__(self, *error):
        self.send_signal(signal.SIGTERM)
        try:
            self.wait(30)
        finally:
            self.kill()

    def output(self):
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def log(self):
        return [json.loads(line) for line in self.output().splitlines() if line.startswith("{")]

    def metrics(self):
        return samples(CLIENT.get(f"{self.url}/metrics").text)

    def children(self):
        return children_of(self.pid)

    def cpu_seconds(self):
        return cpu_seconds_of(self.pid)

    def megabytes(self, field="VmRSS"):
        return megabytes_of(self.pid, field)

    def wait_until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if condition():
                    return self
            time.sleep(0.02)
        raise AssertionError(f"The process has ended, or did not get there in time:\n{self.output()}")

    def wait_for(self, path):
        return self.wait_until(lambda: CLIENT.get(self.url + path).is_success)

    def wait_for_output(self, words):
        return self.wait_until(lambda: words in self.output())


@contextmanager
def child(*arguments, ready="/health", command=(TOKENSIEVE,), **variables):
    """Run `tokensieve ARGUMENTS --port FREE`, and wait for the route `ready`. This blocks: a server that the child
    needs must not live on the calling thread's event loop."""
    port = free_port()
    with Child([*command, *arguments, "--port", port], port, environment(**variables)) as process:
        yield process.wait_for(ready) if ready else process
