"""Sends one request to a server directly and through the proxy, with the model scripted alike for both."""

from contextlib import contextmanager
from dataclasses import dataclass

from tests.outside import ROOT
from tests.servers.outcome import outcome_of
from tests.servers.rewrites import rewritten
from tests.serving import CLIENT, TOKENSIEVE, child

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


@dataclass(frozen=True)
class Route:
    """How the proxy reaches the server."""

    mode: str
    has_folder: bool

    def __str__(self):
        return f"{self.mode}-{'folder' if self.has_folder else 'nofolder'}"


ROUTES = [Route(mode, has_folder) for mode in ("raw", "chat") for has_folder in (True, False)]


@contextmanager
def proxy_for(server, route, *flags):
    """Raw mode is not asked for: the proxy must choose it by itself."""
    variables = {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    if route.mode == "chat":
        flags += ("--mode", "chat")
    if not route.has_folder:
        variables["HF_HUB_CACHE"] = str(server.home / "empty")
    elif server.name == "llama.cpp":  # It names only its GGUF file.
        flags += ("--tokenizer", server.folder)
    command = ("env", "--chdir", server.home if route.has_folder else "/", TOKENSIEVE)
    with child("serve", "--upstream", server.url, *flags, command=command, **variables) as proxy:
        yield proxy


@dataclass
class Comparison:
    """`script` and `delay` are as in `Server.play`. `fields` are the request's."""

    server: object
    proxy: object
    stream: bool

    def both(self, *script, delay=0.0, **fields):
        """The direct outcome and ours, once it is checked that the engine got the same prompt."""
        direct = self.direct(*script, delay=delay, **fields)
        ours = self.ours(*script, delay=delay, **fields)
        prompt, expected = (side.generations[0].prompt if side.generations else None for side in (ours, direct))
        if prompt != expected and rewritten(fields) != fields:
            expected = self.direct(*script, **rewritten(fields) | {"max_tokens": 1}).generations[0].prompt
        assert prompt and expected
        assert self.server.vocabulary.join(prompt) == self.server.vocabulary.join(expected)
        assert prompt == expected
        return direct, ours

    def same(self, *script, **fields):
        """The one reply, for a request on which the proxy must change nothing and cost nothing."""
        direct, ours = self.both(*script, **fields)
        assert ours.reply == direct.reply
        assert ours.tokens == direct.tokens
        assert ours.usage["prompt_tokens"] == len(ours.generations[0].prompt)
        assert len(ours.generations) == 1
        return ours.reply

    def direct(self, *script, **fields):
        return self._send("Directly", self.server.url, script, **fields)

    def ours(self, *script, **fields):
        return self._send("Through us", self.proxy.url, script, **fields)

    def _send(self, side, url, script, delay=0.0, headers=(), **fields):
        body = {"model": self.server.model_id, "messages": QUESTION, "max_tokens": 200, **fields}
        if self.stream:
            body = {"stream": True, "stream_options": {"include_usage": True}} | body
        self.server.play(*script, delay=delay)
        headers = {"Connection": "close", **dict(headers)}  # llama.cpp closes it after a stream, and does not say so.
        response = CLIENT.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=60 if script else 900)
        outcome = outcome_of(response, self.server.generations)
        # pytest shows this when a test fails.
        print(f"{side}: {body}\n  {outcome}")
        text_of = self.server.vocabulary.join
        for generation in outcome.generations:
            bound = "bound" if generation.constraint else "free"
            print(f"  {bound} after {text_of(generation.prompt[-12:])}: {text_of(generation.tokens)}")
        return outcome
