"""A program for the tools' environment: what each framework does with a stream whose call is cut."""

import asyncio
import json
import sys

import agents
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI

removed = []


def remove(path: str) -> str:
    """Deletes a folder."""
    removed.append(path)
    return "gone"


def with_langchain(url, responses, limit):
    settings = {"temperature": 0, "max_retries": 0, "max_tokens": limit, "use_responses_api": responses}
    model = ChatOpenAI(base_url=url, api_key="unused", model="tgi", streaming=True, **settings)
    create_agent(model, [remove]).invoke({"messages": [("user", "Tidy up")]}, {"recursion_limit": 4})


def with_agents(url, responses, limit):
    async def run():
        async with AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            kind = agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel
            agent = agents.Agent(
                name="Cleaner",
                tools=[agents.function_tool(remove)],
                model=kind("tgi", client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=limit),
            )
            async for _ in agents.Runner.run_streamed(agent, "Tidy up", max_turns=1).stream_events():
                pass

    asyncio.run(run())


def main(url):
    agents.set_tracing_disabled(True)
    errors = {}
    for client in (with_langchain, with_agents):
        for responses in (False, True):
            for limit in (100, None):
                name = f"{client.__name__} {responses=} {limit=}"
                try:
                    client(url, responses, limit)
                    errors[name] = ""
                except Exception as error:
                    errors[name] = str(error)
    print(json.dumps([removed, errors]))


if __name__ == "__main__":
    main(sys.argv[1])
