"""A server's end of the line to tests/servers/player.py."""

import json
import os
import socket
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
