"""Stands in for the model of any server, from a thread of the test's process, and records what the engine did.

The plug inside the server sends one JSON line for each event: a generation begins, wants a token, or has written one.
The reply is a line of token ids, the most wanted first. An empty one leaves the choice to the real model.
"""

import json
import socketserver
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.servers.script import Script


@dataclass
class Generation:
    prompt: list[int]
    sampling: dict
    """As the engine resolved it, in the server's own names."""
    constraint: object
    """The grammar or schema that binds the generation, in the server's own form, or None."""
    tokens: list[int] = field(default_factory=list)
    """Those that the engine produced, whether or not anyone read them."""


class Player:
    def __init__(self, vocabulary):
        self.vocabulary = vocabulary
        self._running = {}
        self.play()

    def play(self, *texts, delay=0.0):
        self._texts, self._delay, self.generations, self._recital = texts, delay, [], None

    def recite(self, text):
        """For benchmarks. Each generation gets all of its tokens when it begins, and the plug asks for nothing more."""
        self.play()
        self._recital = [*self.vocabulary.encode(text), self.vocabulary.end]

    def begin(self, id, prompt, sampling, constraint):
        texts = self._texts[len(self.generations) :] or self._texts[-1:]
        generation = Generation(prompt, sampling, constraint)
        self.generations.append(generation)
        self._running[id] = generation, Script(self.vocabulary, texts[0], prompt) if texts else None
        return self._recital

    def rank(self, id):
        time.sleep(self._delay)
        _, script = self._running[id]
        return script and script.ranking()

    def wrote(self, id, token):
        generation, script = self._running[id]
        generation.tokens.append(token)
        if script:
            script.wrote(token)


@contextmanager
def listening(player, path):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                event = json.loads(line)
                ranking = getattr(player, event.pop("event"))(**event) or ()
                self.wfile.write(f"{' '.join(map(str, ranking))}\n".encode())

    with socketserver.ThreadingUnixStreamServer(str(path), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
