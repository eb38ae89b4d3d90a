"""The OpenAI Agents SDK, LangChain and LiteLLM each call a tool and return a typed result."""

import json
from functools import lru_cache
from pathlib import Path

import pytest

from tests.support.fronts import metric, running_front
from tests.support.shards import scripted_shard

pytestmark = pytest.mark.slow

CALLS = {  # by the question's words
    "Try custom.": ("forecast", {"input": "Rome"}),
    "Try local_shell.": ("local_shell", {"command": ["Rome"]}),
    "Try shell.": ("shell", {"commands": ["Rome"]}),
    "Try apply_patch.": ("apply_patch", {"type": "create_file", "path": "Rome", "diff": "+"}),
    "Try namespace.": ("sky__weather", {"city": "Rome"}),
    "weather in Rome": ("weather", {"city": "Rome"}),
}


@lru_cache
def script(prompt):
    if "rainy all day" not in prompt:
        name, arguments = next(call for words, call in CALLS.items() if words in prompt)
        return "<think>Hm</think>" + json.dumps({"name": name, "parameters": arguments})
    return (
        '{"name": "Report", "parameters": {"sky": "rainy"}}' if '"Report"' in prompt else '{"sky": "rainy"}'
    )


def test_a_tool_loop_ends_in_a_typed_result(run_tool, tiny_model):
    shard = scripted_shard(tiny_model(), script, max_input_tokens=1500, max_total_tokens=1600)
    with shard as socket_path, running_front(socket_path, tiny_model(), reasoning=True) as client:
        printed = run_tool("python", Path(__file__).with_name("agent_loops.py"), client.base_url.join("/v1"))
    outcomes = json.loads(printed)
    assert len(outcomes) == 26
    assert {name: each for name, each in outcomes.items() if each != [["Rome"], "rainy"]} == {}


def test_no_framework_runs_a_cut_call(run_tool, tiny_model):
    endless = json.dumps({"name": "remove", "parameters": {"path": "/home/me/" + "q" * 2000}})
    shard = scripted_shard(tiny_model(), endless, max_input_tokens=700, max_total_tokens=800)
    with shard as socket_path, running_front(socket_path, tiny_model()) as client:
        printed = run_tool("python", Path(__file__).with_name("cut_calls.py"), client.base_url.join("/v1"))
        assert metric(client, "tgi_request_generated_tokens_count") == 8
    removed, errors = json.loads(printed)
    assert removed == []
    assert [name for name, error in errors.items() if "the context ran out" in error] == [
        name for name in errors if "limit=None" in name
    ]
    assert (
        errors["with_langchain responses=False limit=100"]
        == errors["with_langchain responses=True limit=100"]
        == ""
    )
