"""The OpenAI Agents SDK and LangChain each call a tool and return a typed result."""

import json
from pathlib import Path

import pytest

from tests.support.fronts import running_front
from tests.support.shards import scripted_shard

pytestmark = pytest.mark.slow


def script(prompt):
    if "rainy all day" not in prompt:
        return '{"name": "weather", "parameters": {"city": "Rome"}}'
    return (
        '{"name": "Report", "parameters": {"sky": "rainy"}}' if '"Report"' in prompt else '{"sky": "rainy"}'
    )


def test_a_tool_loop_ends_in_a_typed_result(run_tool, tiny_model):
    shard = scripted_shard(tiny_model(), script, max_input_tokens=1500, max_total_tokens=1600)
    with shard as socket_path, running_front(socket_path, tiny_model()) as client:
        printed = run_tool("python", Path(__file__).with_name("agent_loops.py"), client.base_url.join("/v1"))
    assert list(json.loads(printed).values()) == [[["Rome"], "rainy"]] * 7
