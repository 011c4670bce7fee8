"""A real Valkey on loopback, which keeps nothing on disk."""

import socket
import subprocess
import time
from contextlib import contextmanager

from tests.outside import program
from tests.serving import free_port


@contextmanager
def valkey(port=None):
    """Gives the URL."""
    port = port or free_port()
    command = [program("valkey-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while not _listening(port):
                assert server.poll() is None, "valkey-server did not start"
                time.sleep(0.01)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
