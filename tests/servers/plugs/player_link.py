"""A server's end of the line to tests/servers/player.py."""

import json
import os
import socket
import time
from functools import cache

import torch

GAP = 30.0
"""Between the logits of neighbouring ranks. It is wide enough that no temperature changes the draw."""


@cache
def _line():
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["PLAYER_SOCKET"])
    return connection.makefile("rw")


def send(event, id, **fields):
    print(json.dumps({"event": event, "id": id, **fields}, default=repr), file=_line(), flush=True)
    return [int(word) for word in _line().readline().split()]


def scripted_logits(id, vocabulary_size):
    """None when there is no script."""
    if not (ranking := send("rank", id)):
        return None
    logits = torch.full([vocabulary_size], -GAP * len(ranking))
    logits[ranking] = -GAP * torch.arange(len(ranking))
    return logits


class Metronome:
    """Makes each step of a recital last as long as one on a GPU would."""

    def __init__(self):
        self._period, self._next = float(os.environ.get("RECITAL_STEP", 0)), 0

    def wait(self):
        self._next = max(self._next + self._period, time.monotonic())
        time.sleep(max(self._next - time.monotonic(), 0))
