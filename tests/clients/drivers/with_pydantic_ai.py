"""Runs an agent with Pydantic AI, as driver.py describes."""

from driver import KEY, MODEL, get_time, get_weather, main
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider


def connect(url, api):
    if api == "messages":
        return AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key=KEY))
    kind = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel}[api]
    return kind(MODEL, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))


async def consume(_, events):
    async for _ in events:
        pass


async def run_agent(url, api, stream, prompt):
    agent = Agent(connect(url, api), tools=[get_weather, get_time], model_settings={"max_tokens": 1000})
    return (await agent.run(prompt, event_stream_handler=consume if stream else None)).output


main(run_agent)
