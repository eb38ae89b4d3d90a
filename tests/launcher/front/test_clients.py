"""Unmodified client libraries against a front on a loopback port."""

import json
from typing import Literal

import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from pydantic import BaseModel

from tests.support.fronts import MODEL_ID, running_front
from tests.support.http_cases import CITY, QUESTION, WEATHER
from tests.support.shards import scripted_shard

KEY = "a-test-key"
ANSWER = "On the Seine\u2028🗼"  # httpx takes the separator for the end of a line


def script(prompt):
    if "tool: sunny" in prompt:
        return "It is sunny."
    if "weather" in prompt:
        return '{"name": "weather", "parameters": {"city": "Rome"}}'
    return ANSWER


class City(BaseModel):
    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def url(tiny_model):
    shard = scripted_shard(tiny_model(), script, max_input_tokens=768, max_total_tokens=1024)
    with shard as socket_path, running_front(socket_path, tiny_model(), api_key=KEY) as client:
        yield str(client.base_url)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def hub(url):
    return InferenceClient(base_url=url, api_key=KEY)


@pytest.fixture
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(params=["hub", "gpt"])
def chat(request):
    """The two libraries spell chat alike."""
    create = request.getfixturevalue(request.param).chat.completions.create
    model = {"model": "any"} if request.param == "gpt" else {}
    return lambda *messages, **fields: create(messages=list(messages or [QUESTION]), **model, **fields)


def test_text_generation(hub):
    assert hub.text_generation("Where?", return_full_text=False) == ANSWER
    details = hub.text_generation("Where?", details=True, decoder_input_details=True).details
    assert details.finish_reason == "eos_token"
    assert "".join(token.text for token in details.prefill + details.tokens) == f"<s>Where?{ANSWER}</s>"


def test_streamed_text_generation(hub):
    chunks = list(hub.text_generation("Where?", stream=True, details=True, return_full_text=False))
    assert "".join(each.token.text for each in chunks if not each.token.special) == ANSWER
    assert (chunks[-1].generated_text, chunks[-1].details.generated_tokens) == (ANSWER, len(chunks))


def test_text_generation_with_a_schema(hub):
    City.model_validate_json(
        hub.text_generation("A", grammar={"type": "json", "value": CITY}, return_full_text=False)
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_becomes_the_hub_clients_own_error(hub, stream):
    with pytest.raises(ValidationError, match="`temperature` must be strictly positive"):
        list(hub.text_generation("Where?", temperature=0, stream=stream))


def test_chat(chat):
    [choice] = chat().choices
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")


def test_streamed_chat(chat):
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content for each in chunks) == ANSWER
    assert (last.choices, last.usage.completion_tokens) == ([], len(chunks))


def test_chat_with_a_schema(chat):
    reply = chat(response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}})
    City.model_validate_json(reply.choices[0].message.content)


def test_a_tool_call_and_the_answer_after_its_result(chat):
    [choice] = chat(tools=[WEATHER]).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Rome"})
    assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    assert (
        chat(QUESTION, choice.message, result, tools=[WEATHER]).choices[0].message.content == "It is sunny."
    )


def test_a_streamed_tool_call(chat):
    functions = [each.choices[0].delta.tool_calls[0].function for each in chat(tools=[WEATHER], stream=True)]
    assert [each.name for each in functions if each.name] == ["weather"]
    assert json.loads("".join(each.arguments for each in functions)) == {"city": "Rome"}


def test_openais_helpers_parse_a_format_and_assemble_a_streamed_call(gpt):
    reply = gpt.chat.completions.parse(model="any", messages=[QUESTION], response_format=City)
    assert isinstance(reply.choices[0].message.parsed, City)
    tools = [openai.pydantic_function_tool(City, name="weather")]
    with gpt.chat.completions.stream(model="any", messages=[QUESTION], tools=tools) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert (message.role, len(call.id), call.function.parsed_arguments) == ("assistant", 9, City(city="Rome"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openai_completions_and_models(gpt):
    assert [model.id for model in gpt.models.list()] == [MODEL_ID]
    assert gpt.completions.create(model="any", prompt="Where?").choices[0].text == ANSWER
    chunks = gpt.completions.create(model="any", prompt="Where?", stream=True)
    assert "".join(each.choices[0].text for each in chunks) == ANSWER


def test_a_refusal_becomes_the_openai_clients_own_error(gpt):
    too_long = {"model": "any", "messages": [QUESTION], "max_tokens": 5000}
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        gpt.chat.completions.create(**too_long)
    assert "must be <= 1024" in refusal.value.body["message"]
    with pytest.raises(openai.APIError, match="must be <= 1024"):
        list(gpt.chat.completions.create(**too_long, stream=True))
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="another").chat.completions.create(**too_long)
