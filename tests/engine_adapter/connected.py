"""An adapter in front of a fake server, with sample requests and a reader for its streams."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from engine_adapter.contract import Conversation, EngineAdapter, Generation, ModelCard, Sampling, Step
from engine_adapter.upstream import Upstream
from tests.fakes.server import FakeServer

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    }
    for name, description in [("get_weather", "The weather in a city."), ("get_time", "The time in a city.")]
]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


@dataclass
class Connected:
    """A fake server, and the adapter and model card that discovery found for it."""

    fake: FakeServer
    upstream: Upstream
    engine: EngineAdapter
    card: ModelCard

    def generation(self, headers=None, extra=None, markers=MARKERS, **sampling):
        return Generation(self.card, Sampling(**sampling), markers=markers, extra=extra or {}, headers=headers or {})

    def complete(self, text="Hello", **options):
        prompt = self.fake.vocabulary.encode(text) if self.engine.abilities.takes_ids else text
        return self.engine.complete(prompt, self.generation(**options))

    def chat(self, text="Hello", **options):
        return self.engine.chat(Conversation([{"role": "user", "content": text}]), self.generation(**options))


async def find(upstream, model, headers):
    """The adapter for this model name, and a card that asks the server by the right name."""
    served = await upstream.choose(model, headers)
    return served.engine, served.card if served.name == served.card.id else replace(served.card, id=served.name)


@asynccontextmanager
async def connected(fake, **options):
    async with fake, opened(fake.url, **options) as upstream:
        yield Connected(fake, upstream, *await find(upstream, fake.model, {}))


@asynccontextmanager
async def opened(url, **options):
    """An `Upstream` that is closed on exit."""
    upstream = Upstream(url, **options)
    try:
        yield upstream
    finally:
        await upstream.close()


class Reply:
    """Collects a whole stream. What had arrived stays readable when `read` raises."""

    def __init__(self):
        self.steps, self.end = [], None

    async def read(self, stream):
        async for items in stream:
            for item in items:
                assert self.end is None, "nothing may follow the end"
                if isinstance(item, Step):
                    self.steps.append(item)
                else:
                    self.end = item
        assert self.end, "a stream that does not raise has an end"
        return self

    text = property(lambda self: "".join(step.text for step in self.steps))
    reasoning = property(lambda self: "".join(step.reasoning for step in self.steps))
    ids = property(lambda self: [id for step in self.steps for id in step.ids])
    calls = property(lambda self: [call for step in self.steps for call in step.calls])
    logprobs = property(lambda self: [entry for step in self.steps for entry in step.logprobs])


async def read(stream):
    return await Reply().read(stream)
