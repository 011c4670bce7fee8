"""The gateway in front of a scripted server, with no HTTP of ours in between."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import parsers
from engine_adapter.contract import Sampling
from engine_adapter.upstream import Upstream
from parsers.format_markers import markers_of
from proxy.gateway import Gateway
from proxy.prompting.server_codec import token_shapes
from proxy.reply import CallEnded, Finished, Report
from proxy.request import Message, Request, Tool, ToolChoice
from proxy.settings import Settings
from tests.fakes import HERMES, FakeMinimal, FakeVllm, build_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER, CLOCK = Tool("weather", "The weather.", CITY), Tool("clock", "The time.")
STRICT_WEATHER = replace(WEATHER, strict=True)
REQUIRED = ToolChoice("required")


def call(name="weather", arguments='{"city": "Oslo"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def tokenizer_for(folder, format="hermes", template=HERMES, **options):
    """Each marker that a real vocabulary would have as one token is one here."""
    shapes = {
        shape
        for text in markers_of(parsers.named_format(format) if isinstance(format, str) else format).texts
        for shape in token_shapes(text)
    }
    tokens = sorted(shape for shape in shapes if not any(other != shape and other in shape for other in shapes))
    return build_tokenizer(folder, tokens, template=template, **options)


@dataclass
class Outcome:
    events: list
    report: Report

    def __post_init__(self):
        message = parsers.collect(self.events)
        self.content, self.reasoning = message["content"], message["reasoning_content"]
        self.calls = [(e.call.name, e.call.arguments) for e in self.events if isinstance(e, CallEnded)]
        self.finished = self.events[-1] if self.events and isinstance(self.events[-1], Finished) else None
        self.reason = self.finished and self.finished.reason


class Rig:
    def __init__(self, fake, gateway):
        self.fake, self.gateway = fake, gateway
        self.sent = []
        """Every event of the latest request, even if it failed."""

    async def ask_all(self, *scripts, messages=None, max_tokens=None, tools=(WEATHER, CLOCK), **fields):
        self.fake.script(*scripts)
        self.fake.generations.clear()
        fields.setdefault("sampling", Sampling(max_tokens=max_tokens))
        request = Request(None, messages or [Message("user", "Weather in Oslo?")], tools, **fields)
        job, choices = await self.gateway.prepare(request, {}), [[] for _ in range(request.n)]
        self.sent = []

        async def emit(index, events):
            choices[index] += events
            self.sent += events

        await job.run(emit)
        return [Outcome(events, report) for events, report in zip(choices, job.reports, strict=True)]

    async def ask(self, *scripts, **fields):
        return (await self.ask_all(*scripts, **fields))[0]

    def added(self, index=-1):
        """What a later generation's prompt has beyond the first's."""
        first, later = self.fake.generations[0].prompt, self.fake.generations[index].prompt
        assert later.startswith(first)
        return later.removeprefix(first)


@asynccontextmanager
async def rig(folder, server=FakeVllm, server_options=None, **settings):
    async with server(folder, **(server_options or {})) as fake:
        upstream = Upstream(fake.url)
        try:
            yield Rig(fake, Gateway(upstream, Settings(upstream=fake.url, **settings)))
        finally:
            await upstream.close()


ONLY_CONTENT = (
    "{% set off = enable_thinking is false %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think></think>' if off and m.role == 'assistant' }}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think></think>' if off }}{% endif %}"
)
"""For a model that reasons. It has no field for that, and knows nothing of tools."""


def rig_for(folder, template, server=FakeMinimal, **settings):
    folder = tokenizer_for(folder, template=template)
    return rig(folder, server, {"context_length": 10**5}, tokenizer=str(folder), **settings)
