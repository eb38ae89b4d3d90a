"""A real model makes, through `tools`, the calls that it writes with no grammar."""

import json
import re

import pytest

from tests.support.fronts import http_client
from tests.support.http_cases import CHATS, COMPLETIONS, chat, complete
from tests.support.models import GRANITE4, real_model
from tests.support.servers import serving
from tests.support.writers import shaped

pytestmark = pytest.mark.slow

WEATHER = {
    "name": "get_weather",
    "description": "Get the weather in a city",
    "parameters": shaped("city", city="string"),
}


def test_the_calls_are_the_models_own():
    pytest.importorskip("transformers.models.granitemoehybrid", reason="this transformers lacks Granite 4")
    model = ["--model-id", real_model(GRANITE4), "--backend", "cpu", "--dtype", "float32"]
    limits = ["--max-batch-size", 2, "--max-input-tokens", 300, "--max-total-tokens", 400]
    with serving(*model, *limits) as server, http_client(server.url) as client:
        for place, cities in enumerate(["Paris", "Tromsø", "Oslo and in Rome"]):
            question = {"role": "user", "content": f"What is the weather in {cities}?"}
            tool = {"type": "function", "function": {**WEATHER, "strict": place == 1}}
            body = chat(question, tools=[tool], max_tokens=80)
            prompt = client.post("/chat_tokenize", json=body).json()["templated_text"]
            free = client.post(COMPLETIONS, json=complete(prompt, max_tokens=80), timeout=600).json()
            written = [json.loads(each) for each in re.findall(r"(?m)^\{.*\}$", free["choices"][0]["text"])]
            reply = client.post(CHATS, json=body, timeout=600).json()
            calls = [call["function"] for call in reply["choices"][0]["message"]["tool_calls"]]
            assert [
                {"name": each["name"], "arguments": json.loads(each["arguments"])} for each in calls
            ] == written
            assert reply["usage"]["completion_tokens"] == free["usage"]["completion_tokens"]
            assert len(written) == 1 + ("and" in cities)
