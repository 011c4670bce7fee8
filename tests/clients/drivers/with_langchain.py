"""Runs an agent with LangChain, as driver.py describes."""

from driver import KEY, MODEL, get_time, get_weather, main
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


async def run_agent(url, api, stream, prompt):
    model = ChatOpenAI(
        model=MODEL, base_url=f"{url}/v1", api_key=KEY, use_responses_api=api == "responses", streaming=stream
    )
    state = await create_agent(model, [get_weather, get_time]).ainvoke({"messages": [("user", prompt)]})
    return state["messages"][-1].text


main(run_agent)
