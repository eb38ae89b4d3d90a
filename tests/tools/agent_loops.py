"""A program for the tools' environment: a tool loop with a typed result, in each framework and API."""

import asyncio
import json
import sys
from typing import Literal

import agents
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic import BaseModel

QUESTION = "What is the weather in Rome?"
asked = []


class Report(BaseModel):
    sky: Literal["sunny", "rainy"]


def weather(city: Literal["Paris", "Rome"]) -> str:
    """Tells the weather in a city."""
    asked.append(city)
    return "rainy all day"


async def with_agents(url, model_class, streams):
    async with AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        agent = agents.Agent(
            name="Forecaster",
            instructions="Use the tool.",
            tools=[agents.function_tool(weather)],
            output_type=Report,
            model=model_class("tgi", client),
            model_settings=agents.ModelSettings(temperature=0),
        )
        if not streams:
            return (await agents.Runner.run(agent, QUESTION, max_turns=4)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, max_turns=4)
        async for _ in result.stream_events():
            pass
        return result.final_output


def with_langchain(url, strategy, responses):
    model = ChatOpenAI(
        base_url=url, api_key="unused", model="tgi", temperature=0, max_retries=0, use_responses_api=responses
    )
    agent = create_agent(model, [weather], response_format=strategy(Report))
    state = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]}, {"recursion_limit": 10})
    return state["structured_response"]


def main(url):
    agents.set_tracing_disabled(True)
    outcomes = {}

    def note(name, report):
        outcomes[name] = [asked.copy(), report.sky]
        asked.clear()

    for model_class in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        for streams in (False, True):
            note(f"{model_class.__name__} {streams=}", asyncio.run(with_agents(url, model_class, streams)))
    for strategy, responses in [(ProviderStrategy, False), (ProviderStrategy, True), (ToolStrategy, False)]:
        note(f"LangChain {strategy.__name__} {responses=}", with_langchain(url, strategy, responses))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1])
