"""/v1/messages and /v1/messages/count_tokens. A plain reply is the sum of the events of a stream."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial

from launcher.chat.answers import Piece
from launcher.front.anthropic.bodies import CountBody, MessagesBody
from launcher.front.anthropic.content import BlockEvents, Content
from launcher.front.anthropic.replies import (
    BlockEvent,
    Ending,
    MessageEvent,
    MessageReply,
    MessageUsage,
    StopReason,
    TokenCount,
)
from launcher.front.core.bodies import Document
from launcher.front.core.chatting import Chatting, prompt_of
from launcher.front.core.errors import LongPromptError, invalid
from launcher.front.core.reply_writer import Reply, compute_headers, reply_cost, timing_headers, to_json
from launcher.front.core.request_ids import request_id
from launcher.front.core.service import Service
from launcher.front.core.token_spans import token_count
from launcher.front.core.validation import check_stops


async def messages(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(MessagesBody, document)
    check_stops("stop_sequences", body.stop_sequences, service.config)
    conversation = await service.compute(document.size // 10, body.conversation)
    options = body.options(service.model)
    chatting = await Chatting.of(service, document, reply, conversation, options)
    message = _Message(service, body, chatting)
    try:
        await (message.stream(reply) if body.stream else message.answer(reply))
    except LongPromptError:
        # Clients look for these words, and work out from the numbers how much to leave out.
        tokens = await token_count(service, document.caller, options.adapter_id, chatting.prompt)
        raise invalid(
            f"prompt is too long: {tokens} tokens > {service.limits.max_input_tokens} maximum"
        ) from None


async def count_tokens(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(CountBody, document)
    conversation = await service.compute(document.size // 10, body.conversation)
    adapter = service.model.adapter(body.model)
    prompt = await prompt_of(service, document, conversation, adapter)
    reply.reserve(len(prompt))
    await reply.json(TokenCount(input_tokens=await token_count(service, document.caller, adapter, prompt)))


class _Message:
    def __init__(self, service: Service, body: MessagesBody, chatting: Chatting) -> None:
        self._service, self._body, self._chatting = service, body, chatting

    async def answer(self, reply: Reply) -> None:
        content = Content()

        async def keep(events: list[BlockEvent]) -> None:
            for event in events:
                content.add(event)

        await self._follow(keep)
        runs, ending = self._chatting.runs, self._ending()
        whole: MessageReply = {**self._opening(), **ending, "content": content.blocks, "usage": self._usage()}
        text = await self._service.compute(reply_cost(runs), partial(to_json, whole))
        await reply.json_text(text, timing_headers(self._service, runs))

    async def stream(self, reply: Reply) -> None:
        has_started = False

        async def send(events: list[BlockEvent]) -> None:
            nonlocal has_started
            if not has_started:  # only the first token tells how much of the prompt was reused
                has_started = True
                await reply.named_events([{"type": "message_start", "message": self._opening()}])
            if events:
                await reply.named_events(events)

        headers = compute_headers(self._service, [self._chatting.prompt])
        reply.plan_named_stream(headers, (), lambda error: error.anthropic_body(request_id.get()))
        await self._follow(send)
        last: list[MessageEvent] = [
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()},
            {"type": "message_stop"},
        ]
        await reply.named_events(last)

    async def _follow(self, give: Callable[[list[BlockEvent]], Awaitable[None]]) -> None:
        chatting, blocks = self._chatting, BlockEvents(self._body.thinking)

        async def tell(_: int, pieces: list[Piece]) -> None:
            await give([*blocks.add(pieces if self._body.max_tokens else ())])

        async with chatting.start():
            await chatting.follow(tell)
        await give([*blocks.close()])

    def _opening(self) -> MessageReply:
        return {
            "type": "message",
            "id": f"msg_{secrets.token_hex(12)}",
            "role": "assistant",
            "model": self._service.model.answering(self._body.model),
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(with_output=False),
        }

    def _ending(self) -> Ending:
        reason = self._stop_reason()
        stop = self._chatting.answers[0].stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _stop_reason(self) -> StopReason:
        [run], [answer], asked = self._chatting.runs, self._chatting.answers, self._body.max_tokens
        if answer.finish_reason == "length" or not asked:
            is_full = run.request.max_new_tokens <= answer.tokens < asked
            return "model_context_window_exceeded" if is_full else "max_tokens"
        if answer.finish_reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if answer.stop_string else "end_turn"

    def _usage(self, with_output: bool = True) -> MessageUsage:
        [run], [answer] = self._chatting.runs, self._chatting.answers
        cached, counts = run.generations[0].cached_tokens, with_output and self._body.max_tokens > 0
        return {
            "input_tokens": run.input_length - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": answer.tokens if counts else 0,
            "output_tokens_details": {"thinking_tokens": answer.thought_tokens if counts else 0},
        }
