"""A real Valkey on loopback, which keeps no data on disk."""

import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager

import redis

from tests.outside import program
from tests.serving import free_port

SLOTS = 16384


@contextmanager
def valkey(port=None, *flags):
    """Gives the URL."""
    port = port or free_port()
    command = [program("valkey-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", *flags]
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, cwd=home) as server,
    ):
        try:
            while not _listening(port):
                assert server.poll() is None, "valkey-server did not start"
                time.sleep(0.01)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


@contextmanager
def valkey_cluster(size):
    """Gives the URL of each node. They share the slots evenly."""
    with ExitStack() as stack:
        urls, nodes = [], []
        for index in range(size):
            port, bus = free_port(), free_port()
            urls.append(stack.enter_context(valkey(port, "--cluster-enabled", "yes", "--cluster-port", bus)))
            node = stack.enter_context(redis.from_url(urls[-1]))
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", SLOTS * index // size, SLOTS * (index + 1) // size - 1)
            for earlier in nodes:
                earlier.execute_command("CLUSTER", "MEET", "127.0.0.1", port, bus)
            nodes.append(node)
        deadline = time.monotonic() + 30
        while not all(node.cluster("INFO")["cluster_state"] == "ok" for node in nodes):
            assert time.monotonic() < deadline, "the cluster did not form"
            time.sleep(0.05)
        yield urls


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
