"""A program for the tools' environment: a tool loop with a typed result, in each framework and API."""

import asyncio
import json
import sys
from types import SimpleNamespace
from typing import Literal

import agents
import litellm
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic import BaseModel

QUESTION = "What is the weather in Rome?"
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
LITELLM_OPTIONS = {"api_key": "unused", "temperature": 0, "max_retries": 0, "timeout": 300, "user": "sailor"}
asked = []


class Report(BaseModel):
    sky: Literal["sunny", "rainy"]


def weather(city: Literal["Paris", "Rome"]) -> str:
    """Tells the weather in a city."""
    asked.append(city)
    return "rainy all day"


async def with_agents(url, model_class, streams, tools, question):
    async with AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        agent = agents.Agent(
            name="Forecaster",
            instructions="Use the tool.",
            tools=tools,
            output_type=Report,
            model=model_class("tgi", client),
            model_settings=agents.ModelSettings(temperature=0, verbosity="low", prompt_cache_retention="24h"),
        )
        if not streams:
            return (await agents.Runner.run(agent, question, max_turns=4)).final_output
        result = agents.Runner.run_streamed(agent, question, max_turns=4)
        async for _ in result.stream_events():
            pass
        return result.final_output


def other_kinds():
    """Of tool that the client runs. Each only asks `weather`."""
    editor = SimpleNamespace(create_file=lambda operation: weather(operation.path))
    return {
        "custom": [agents.CustomTool("forecast", "Takes a city.", lambda _, city: weather(city))],
        "local_shell": [agents.LocalShellTool(lambda request: weather(*request.data.action.command))],
        "shell": [agents.ShellTool(lambda request: weather(*request.data.action.commands))],
        "apply_patch": [agents.ApplyPatchTool(editor)],
        "namespace": agents.tool_namespace(
            name="sky", description="Above", tools=[agents.function_tool(weather)]
        ),
    }


def with_langchain(url, strategy, responses, streams):
    model = ChatOpenAI(
        base_url=url,
        api_key="unused",
        model="tgi",
        temperature=0,
        max_retries=0,
        use_responses_api=responses,
        streaming=streams,
    )
    agent = create_agent(model, [weather], response_format=strategy(Report))
    state = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]}, {"recursion_limit": 10})
    return state["structured_response"]


def with_litellm_chat(url, provider, streams):
    messages = [{"role": "user", "content": QUESTION}]

    def ask():
        reply = litellm.completion(
            f"{provider}/tgi",
            messages,
            api_base=url,
            tools=[{"type": "function", "function": FUNCTION}],
            response_format=Report,
            stream=streams,
            **LITELLM_OPTIONS,
        )
        return (litellm.stream_chunk_builder([*reply]) if streams else reply).choices[0].message

    calling = ask()
    [call] = calling.tool_calls
    result = weather(**json.loads(call.function.arguments))
    messages += [calling, {"role": "tool", "tool_call_id": call.id, "content": result}]
    return Report.model_validate_json(ask().content)


def with_litellm_responses(url, streams):
    items = [{"role": "user", "content": QUESTION}]

    def ask():
        reply = litellm.responses(
            items,
            "openai/tgi",
            api_base=url,
            tools=[{"type": "function", **FUNCTION}],
            text_format=Report,
            stream=streams,
            **LITELLM_OPTIONS,
        )
        return ([*reply][-1].response if streams else reply).model_dump()["output"]

    items += ask()
    result = weather(**json.loads(items[-1]["arguments"]))
    items.append({"type": "function_call_output", "call_id": items[-1]["call_id"], "output": result})
    return Report.model_validate_json(ask()[-1]["content"][0]["text"])


def main(url):
    agents.set_tracing_disabled(True)
    litellm.telemetry, litellm.suppress_debug_info = False, True
    outcomes = {}

    def note(name, report):
        outcomes[f"{name} {streams=}"] = [asked.copy(), report.sky]
        asked.clear()

    for streams in (False, True):
        for model_class in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
            run = with_agents(url, model_class, streams, [agents.function_tool(weather)], QUESTION)
            note(model_class.__name__, asyncio.run(run))
        for kind, tools in other_kinds().items():
            run = with_agents(
                url, agents.OpenAIResponsesModel, streams, [*tools, agents.WebSearchTool()], f"Try {kind}."
            )
            note(f"Agents SDK {kind}", asyncio.run(run))
        for strategy, responses in [
            (ProviderStrategy, False),
            (ProviderStrategy, True),
            (ToolStrategy, False),
        ]:
            note(
                f"LangChain {strategy.__name__} {responses=}",
                with_langchain(url, strategy, responses, streams),
            )
        for provider in ("openai", "hosted_vllm"):
            note(f"LiteLLM {provider}", with_litellm_chat(url, provider, streams))
        note("LiteLLM responses", with_litellm_responses(url, streams))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1])
