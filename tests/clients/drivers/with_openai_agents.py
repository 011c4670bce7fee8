"""Runs an agent with the OpenAI Agents SDK, as driver.py describes."""

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from driver import KEY, MODEL, get_time, get_weather, main
from openai import AsyncOpenAI

set_tracing_disabled(True)


async def run_agent(url, api, stream, prompt):
    kind = {"chat": OpenAIChatCompletionsModel, "responses": OpenAIResponsesModel}[api]
    model = kind(MODEL, AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY))
    agent = Agent("forecaster", model=model, tools=[function_tool(get_weather), function_tool(get_time)])
    if not stream:
        return (await Runner.run(agent, prompt)).final_output
    result = Runner.run_streamed(agent, prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output


main(run_agent)
