"""Calls /v1/responses whole and streamed, and checks both against OpenAI's SDK."""

import json
from contextlib import contextmanager

import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.tool_templates import HERMES, templated_front

RESPONSES = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
# Hermes's format, with each turn's thinking and the effort.
THOUGHTFUL = "{% if reasoning_effort %}[{{ reasoning_effort }}]{% endif %}" + HERMES.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)


class Model:
    """It writes `reply`, behind a front. `prompt` is the last that it read."""

    reply = prompt = client = sdk = None

    def script(self, prompt):
        self.prompt = prompt
        return self.reply

    def respond(self, reply, **fields):
        self.reply = reply
        return respond(self.client, self.sdk, **fields)

    def refusal(self, **fields):
        """The error, which is the same for a stream."""
        replies = [
            self.client.post(RESPONSES, json={"input": "Hi", **fields, "stream": each})
            for each in (False, True)
        ]
        assert [each.status_code for each in replies] == [422, 422]
        assert replies[0].text == replies[1].text
        return replies[0].json()["error"]


def sdk_of(client):
    return openai.OpenAI(base_url=client.base_url.join("/v1"), api_key="-", max_retries=0, http_client=client)


@contextmanager
def served_model(model_dir, folder):
    model = Model()
    with templated_front(model_dir, folder, THOUGHTFUL, model.script) as client:
        model.client, model.sdk = client, sdk_of(client)
        yield model


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def respond(client, sdk, **fields):
    """The response, after checking that the events which the SDK's helper passes on add up to the same."""
    body = {"input": "Where?", "temperature": 0, **fields}
    reply = client.post(RESPONSES, json=body)
    assert reply.status_code == 200, reply.text
    plain = Response.model_validate(reply.json())
    with sdk.responses.stream(model="tgi", input="", extra_body=body) as stream:
        told = [EVENT.validate_python(each.to_dict(warnings=False)) for each in stream]
    assert [each.sequence_number for each in told] == list(range(len(told)))
    assert (told[0].type, told[-1].type) == ("response.created", f"response.{plain.status}")
    ended = [each for each in told if each.type == "response.output_item.done"]
    assert [each.item.id for each in ended] == [each.id for each in told[-1].response.output]
    assert [gist(each.item) for each in ended] == [*map(gist, plain.output)]
    for done in ended:
        deltas = [
            each for each in told if each.type.endswith(".delta") and each.output_index == done.output_index
        ]
        assert "".join(each.delta for each in deltas) == text_of(done.item)
    return plain


def gist(item):
    return item.model_dump(exclude={"id", "call_id"}, exclude_none=True)


def text_of(item):
    """What its deltas add up to."""
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    if item.type == "shell_call":
        return "".join(item.action.commands)
    return item.arguments if item.type == "function_call" else getattr(item, "input", "")


def user(text):
    return {"role": "user", "content": [{"type": "input_text", "text": text}]}
