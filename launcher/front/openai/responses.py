"""/v1/responses, with no state: a chat whose answer is given as a list of items."""

import time
import uuid
from functools import partial
from itertools import count
from typing import cast

from launcher.chat.answers import Piece
from launcher.chat.templates import Json
from launcher.front.core.answering import Answering
from launcher.front.core.bodies import Document
from launcher.front.core.errors import ApiError
from launcher.front.core.reply_parts import compute_headers, reply_cost, timing_headers
from launcher.front.core.reply_writer import Reply, to_json
from launcher.front.core.service import Service
from launcher.front.openai.bodies import ChatBody
from launcher.front.openai.completions import usage
from launcher.front.openai.logprobs import chat_logprob
from launcher.front.openai.responses_bodies import ResponsesBody
from launcher.front.openai.responses_output import Output, Response


async def responses(service: Service, document: Document, reply: Reply) -> None:
    body, given = await service.parse(ResponsesBody, document), cast(Json, document.value)
    chat = await service.compute(document.size // 10, partial(body.as_chat, given))
    answering = await Answering.of(service, document, reply, chat.conversation(), chat.options(service.model))
    reply.reserve(2 * document.size)  # a reply repeats the instructions and the tools
    response, output, numbers = (
        _begun(body, chat, given, service.model.answering(chat.model)),
        Output(),
        count(),
    )

    async def announce(events: list[Json]) -> None:
        if chat.stream:
            await reply.named_events({**event, "sequence_number": next(numbers)} for event in events)

    async def tell(_: int, pieces: list[Piece]) -> None:
        events = []
        for piece in pieces:
            scored = piece.generations if chat.logprobs or chat.top_logprobs else ()
            events += output.add(piece, [chat_logprob(service.tokenizer, each) for each in scored])
        await announce(events)

    def failure_event(error: ApiError) -> Json:
        cause = {"code": "invalid_prompt" if error.status == 422 else "server_error", "message": str(error)}
        failed = {**response, "status": "failed", "output": output.items, "error": cause}
        return {"type": "response.failed", "sequence_number": next(numbers), "response": failed}

    if chat.stream:
        opening = [
            {"type": f"response.{stage}", "response": response, "sequence_number": next(numbers)}
            for stage in ("created", "in_progress")
        ]
        reply.plan_named_stream(compute_headers(service, [answering.prompt]), opening, failure_event)
    async with answering.start():
        await answering.follow(tell)

    [answer] = answering.answers
    is_cut = answer.finish_reason == "length"
    response["status"] = "incomplete" if is_cut else "completed"
    response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
    for event in output.end(response["status"]):  # each repeats all the logprobs
        await announce([event])
    response["output"], response["usage"] = output.items, _usage(answering)
    if chat.stream:
        await announce([{"type": f"response.{response['status']}", "response": response}])
    else:
        text = await service.compute(reply_cost(answering.runs), partial(to_json, response))
        await reply.json_text(text, timing_headers(service, answering.runs))


def _begun(body: ResponsesBody, chat: ChatBody, given: Json, model: str) -> Response:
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
        "parallel_tool_calls": chat.parallel_tool_calls,
        "store": False,
        "temperature": chat.temperature,
        "top_p": chat.top_p,
        "text": given.get("text") or {"format": {"type": "text"}},
        "tool_choice": given.get("tool_choice") or "auto",
        "tools": given.get("tools") or [],
    }


def _usage(answering: Answering) -> Json:
    counts = usage(answering.runs)
    return {
        "input_tokens": counts["prompt_tokens"],
        "input_tokens_details": {**counts["prompt_tokens_details"], "cache_write_tokens": 0},
        "output_tokens": counts["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": answering.answers[0].thought_tokens},
        "total_tokens": counts["total_tokens"],
    }
