"""/v1/responses: a chat whose answer is given as a list of items."""

import time
import uuid
from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any, Literal, cast

from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic reads only these

from launcher.chat.answers import Piece
from launcher.chat.templates import Json
from launcher.front.core.bodies import Document
from launcher.front.core.chatting import Chatting
from launcher.front.core.errors import ApiError, CutCallError, LongPromptError
from launcher.front.core.reply_writer import Reply, compute_headers, reply_cost, timing_headers, to_json
from launcher.front.core.service import Service
from launcher.front.openai.completions import usage
from launcher.front.openai.replies import chat_logprob
from launcher.front.openai.responses.body import ResponsesBody
from launcher.front.openai.responses.output_items import Output
from launcher.front.openai.responses.tool_kinds import HostedTool


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[dict[str, Any]]
    usage: dict[str, Any] | None
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, Any]
    parallel_tool_calls: bool
    store: bool
    temperature: float | None
    top_p: float | None
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]


class ResponseEvent(TypedDict):
    """Each type has the further keys that OpenAI's has."""

    type: str
    sequence_number: int
    response: NotRequired[Response]
    delta: NotRequired[str]


async def responses(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(ResponsesBody, document)
    conversation, toolbox = await service.compute(document.size // 10, body.conversation)
    chatting = await Chatting.of(service, document, reply, conversation, body.options(service.model))
    reply.reserve(2 * document.size)  # a reply repeats the instructions and the tools
    response = _begun(body, cast(Json, document.value), service.model.answering(body.model))
    output, numbers, has_logprobs = Output(toolbox.addresses), count(), body.has_logprobs
    response["output"] = output.items

    def numbered(event: Json) -> Json:
        return {**event, "sequence_number": next(numbers)}

    async def announce(events: Iterable[Json]) -> None:
        events = [*events]  # making them fills the output, and may fail
        if body.stream:
            await reply.named_events(map(numbered, events))

    async def tell(_: int, pieces: list[Piece]) -> None:
        events: list[Json] = []
        for piece in pieces:
            scored = piece.generations if has_logprobs else ()
            events += output.add(piece, [chat_logprob(service.tokenizer, each) for each in scored])
        await announce(events)

    def failure_event(error: ApiError) -> Json:
        code = "invalid_prompt" if error.status == 422 else "server_error"
        is_full = isinstance(error, LongPromptError) or (isinstance(error, CutCallError) and error.is_full)
        if is_full and body.is_from_codex:
            code = "context_length_exceeded"
        failed = {**response, "status": "failed", "error": {"code": code, "message": str(error)}}
        return numbered({"type": "response.failed", "response": failed})

    if body.stream:
        opening = [
            numbered({"type": f"response.{at}", "response": response}) for at in ("created", "in_progress")
        ]
        reply.plan_named_stream(compute_headers(service, [chatting.prompt]), opening, failure_event)
        reply.pulse = lambda: announce([{"type": "response.in_progress", "response": response}])
    try:
        async with chatting.start():
            await chatting.follow(tell)
    except LongPromptError:
        if body.is_from_codex:  # it knows this error, and can shorten its history, only inside a stream
            await announce([])
        raise

    [answer], reply.pulse = chatting.answers, None
    is_cut = answer.finish_reason == "length"
    for event in output.end(is_cut, answer.whole_calls):  # each may repeat all the logprobs
        await announce([event])
    response["usage"] = _usage(chatting)
    if body.stream and output.is_streaming_a_call:
        chatting.check_told_calls()
    response["status"] = "incomplete" if is_cut else "completed"
    response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
    if body.stream:
        await announce([{"type": f"response.{response['status']}", "response": response}])
    else:
        text = await service.compute(reply_cost(chatting.runs), partial(to_json, response))
        await reply.json_text(text, timing_headers(service, chatting.runs))


def _begun(body: ResponsesBody, given: Json, model: str) -> Response:
    tools = zip(given.get("tools") or [], body.tools, strict=True)
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "store": False,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "text": given.get("text") or {"format": {"type": "text"}},
        "tool_choice": given.get("tool_choice") or "auto",
        "tools": [tool for tool, read in tools if not isinstance(read, HostedTool)],
    }


def _usage(chatting: Chatting) -> Json:
    counts = usage(chatting.runs)
    return {
        "input_tokens": counts["prompt_tokens"],
        "input_tokens_details": {**counts["prompt_tokens_details"], "cache_write_tokens": 0},
        "output_tokens": counts["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": chatting.answers[0].thought_tokens},
        "total_tokens": counts["total_tokens"],
    }
