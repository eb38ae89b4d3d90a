"""TGI's own routes: /generate, /generate_stream and /tokenize."""

from collections.abc import Sequence
from itertools import count
from statistics import fmean
from typing import TypeVar, cast
from urllib.parse import quote

# ruff: noqa: RUF012 (this is a pydantic model, which ruff cannot see from here)
from pydantic import ConfigDict, Field

from launcher.front.core.bodies import Body, Document, Parameters
from launcher.front.core.callers import IDENTIFYING_KEYS, Caller
from launcher.front.core.errors import invalid
from launcher.front.core.reply_writer import (
    Reply,
    compute_headers,
    logprob_of,
    reply_cost,
    timing_headers,
    to_json,
)
from launcher.front.core.run import Run
from launcher.front.core.service import Service
from launcher.front.core.token_spans import token_spans
from launcher.front.tgi.replies import (
    Details,
    Ending,
    GenerateEvent,
    GenerateReply,
    OutputToken,
    SequenceDetails,
)
from launcher.limits import MAX_NAME_CHARACTERS
from shard.types import GeneratedText, Generation, Token


class GenerateBody(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}}]}
    )

    inputs: str
    parameters: Parameters = Field(default_factory=lambda: Parameters(do_sample=True))
    stream: bool = Field(
        default=False, description="On `/` and `/invocations`, reply with server-sent events."
    )

    ignored = IDENTIFYING_KEYS | {"model", "options"}
    advice = {
        **dict.fromkeys(Parameters.model_fields, "put it inside `parameters`"),
        **dict.fromkeys(["input", "prompt", "text", "text_inputs"], "the prompt goes in `inputs`"),
        "messages": "send chats to /v1/chat/completions",
    }


AnyBody = TypeVar("AnyBody", bound=GenerateBody)


async def generate(service: Service, document: Document, reply: Reply) -> None:
    body = await read_body(service, document, GenerateBody)
    if body.stream:
        raise invalid("`stream` is not supported on /generate: use /generate_stream")
    await reply.json_text(*await generate_whole(service, document.caller, body))


async def generate_stream(service: Service, document: Document, reply: Reply) -> None:
    await stream(service, document.caller, await read_body(service, document, GenerateBody), reply)


async def read_body(service: Service, document: Document, shape: type[AnyBody]) -> AnyBody:
    """`model` is not TGI's, but /invocations takes it with a chat, so clients send it with `inputs` too."""
    body = await service.parse(shape, document)
    named = cast(dict[str, object], document.value).get("model")
    if isinstance(named, str) and (adapter := service.model.adapter(named[: MAX_NAME_CHARACTERS + 1])):
        if body.parameters.adapter_id not in (None, "", adapter):
            raise invalid(f"`model` names the adapter `{adapter}`, and `adapter_id` differs: give only one")
        body.parameters.adapter_id = adapter
    return body


async def generate_whole(service: Service, caller: Caller, body: GenerateBody) -> tuple[str, dict[str, str]]:
    """The reply's JSON and headers."""
    named = model_header(service, body)
    runs = best_first(await service.generate(caller, [body.inputs], body.parameters))
    content = await service.compute(reply_cost(runs), lambda: to_json(whole_reply(body, *runs)))
    return content, timing_headers(service, runs[:1]) | named


def model_header(service: Service, body: GenerateBody) -> dict[str, str]:
    """TGI's bodies have no key for it."""
    return {"x-served-model": quote(service.model.answering(body.parameters.adapter_id))}


def whole_reply(body: GenerateBody, best: Run, *others: Run) -> GenerateReply:
    content: GenerateReply = {"generated_text": _text(body, best.result)}
    if body.parameters.details or body.parameters.decoder_input_details:
        details: Details = {**_details(best)}
        if others:
            details["best_of_sequences"] = [
                {"generated_text": _text(body, run.result), **_details(run)} for run in others
            ]
        content["details"] = details
    return content


async def stream(service: Service, caller: Caller, body: GenerateBody, reply: Reply) -> None:
    await reply.start_stream(compute_headers(service, [body.inputs]) | model_header(service, body))
    if body.parameters.best_of != 1:
        raise invalid("`best_of` != 1 is not supported when streaming tokens")
    if body.parameters.decoder_input_details:
        raise invalid("`decoder_input_details` == true is not supported when streaming tokens")

    indices = count(1)
    async with service.start(caller, [body.inputs], body.parameters) as [run]:
        async for fresh in run:
            await reply.events(_event(body, run, next(indices), each) for each in fresh)


def _event(body: GenerateBody, run: Run, index: int, generation: Generation) -> GenerateEvent:
    token = _token(generation.token)
    event: GenerateEvent = {"index": index, "token": token, "generated_text": None, "details": None}
    if generation.top_tokens:
        event["top_tokens"] = [_token(each) for each in generation.top_tokens]
    if (result := generation.generated_text) is not None:
        event["generated_text"] = _text(body, result)
        if body.parameters.details:
            event["details"] = {**_ending(result), "input_length": run.input_length}
    return event


def best_first(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: -fmean(generation.token.logprob for generation in run.generations))


def _text(body: GenerateBody, result: GeneratedText) -> str:
    return body.inputs + result.text if body.parameters.return_full_text else result.text


def _ending(result: GeneratedText) -> Ending:
    reason = result.finish_reason.name.lower()
    return {"finish_reason": reason, "generated_tokens": result.generated_tokens, "seed": result.seed}


def _details(run: Run) -> SequenceDetails:
    prompt = run.generations[0].prefill_tokens
    details: SequenceDetails = {
        **_ending(run.result),
        "prefill": [{"id": each.id, "text": each.text, "logprob": logprob_of(each)} for each in prompt],
        "tokens": [_token(generation.token) for generation in run.generations],
    }
    if run.request.top_n_tokens:
        details["top_tokens"] = [[_token(each) for each in step.top_tokens] for step in run.generations]
    return details


def _token(token: Token) -> OutputToken:
    return {"id": token.id, "text": token.text, "logprob": logprob_of(token), "special": token.special}


async def tokenize(service: Service, document: Document, reply: Reply) -> None:
    body = await read_body(service, document, GenerateBody)
    adapter = service.model.adapter(body.parameters.adapter_id)
    await reply.json_text(await token_spans(service, document.caller, adapter, body.inputs, True, reply))
