"""/v1/chat/completions and /chat_tokenize. A plain reply is the sum of the pieces of a stream."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from launcher.front.core.bodies import Document
from launcher.front.core.errors import tool_error
from launcher.front.core.reply_parts import compute_headers, logprob_of, reply_cost, timing_headers
from launcher.front.core.reply_writer import Reply, to_json
from launcher.front.core.run import Run
from launcher.front.core.service import Service
from launcher.front.core.token_spans import token_spans
from launcher.front.openai.bodies import ChatBody
from launcher.front.openai.completions import envelope, usage
from launcher.front.openai.replies import (
    CalledFunction,
    ChatChoice,
    ChatEvent,
    ChatEventChoice,
    ChatReply,
    Delta,
    FunctionDelta,
    Logprobs,
    OutputMessage,
    TokenLogprob,
)
from launcher.front.openai.tools import NO_TOOL, CallReader, ToolOffer
from launcher.front.openai.visible_text import Opening, VisibleText
from shard.types import Generation


class Piece(NamedTuple):
    text: str  # of the content, or of a call's arguments
    generations: list[Generation]
    finish_reason: str | None
    tool: str | None = None


Emit = Callable[[list[Piece]], Awaitable[None]]


async def chat_completions(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(ChatBody, document)
    offer = ToolOffer.of(body)
    prompt = await service.compute(document.size, partial(render_prompt, service, body, offer))
    reply.reserve(len(prompt))
    chat = Chat(service, body, document.size, offer, prompt)
    await (chat.stream(reply) if body.stream else chat.answer(reply))


async def chat_tokenize(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(ChatBody, document)
    text = await service.compute(document.size, partial(render_prompt, service, body, ToolOffer.of(body)))
    spans = await token_spans(service, text, False, reply)
    await reply.json_text(f'{{"tokenize_response":{spans},"templated_text":{to_json(text)}}}')


def render_prompt(service: Service, body: ChatBody, offer: ToolOffer | None) -> str:
    template = service.templates.choose(with_tools=offer is not None)
    if offer is None:
        return template.render(body.messages, body.chat_template_kwargs)
    instruction = body.tool_prompt or offer.instruction()
    return template.render(body.messages, body.chat_template_kwargs, offer.listing(), instruction)


class Chat:
    def __init__(
        self, service: Service, body: ChatBody, size: int, offer: ToolOffer | None, prompt: str
    ) -> None:
        self._service = service
        self._body = body
        self._size = size
        self._offer = offer
        self._prompt = prompt
        self._model = body.model if body.model and body.model != "tgi" else service.config.model_id
        self._opened = False

    async def answer(self, reply: Reply) -> None:
        pieces: list[Piece] = []

        async def keep(fresh: list[Piece]) -> None:
            pieces.extend(fresh)

        run = await self._generate(keep)
        content = await self._service.compute(reply_cost([run]), lambda: to_json(self._whole(run, pieces)))
        await reply.json_text(content, timing_headers(self._service, [run]))

    def _whole(self, run: Run, pieces: list[Piece]) -> ChatReply:
        text, last = "".join(piece.text for piece in pieces), pieces[-1]
        message: OutputMessage = {"role": "assistant"}
        if last.tool is None:
            message["content"] = text
        else:
            function: CalledFunction = {"description": None, "name": last.tool, "arguments": text}
            message["tool_calls"] = [{"id": _call_id(), "type": "function", "function": function}]
        choice: ChatChoice = {
            "index": 0,
            "message": message,
            "logprobs": self._logprobs([each for piece in pieces for each in piece.generations]),
            "finish_reason": last.finish_reason or "stop",
        }
        head = envelope("chat.completion", "chatcmpl", self._model)
        return {**head, "choices": [choice], "usage": usage([run])}

    async def stream(self, reply: Reply) -> None:
        head = envelope("chat.completion.chunk", "chatcmpl", self._model)

        def event(piece: Piece) -> ChatEvent:
            choice: ChatEventChoice = {
                "index": 0,
                "delta": self._delta(piece),
                "logprobs": self._logprobs(piece.generations),
                "finish_reason": piece.finish_reason,
            }
            return {**head, "choices": [choice], "usage": None}

        await reply.start_stream(compute_headers(self._service, [self._prompt]), openai=True)
        run = await self._generate(lambda pieces: reply.events(map(event, pieces)))
        if self._body.stream_options.include_usage:
            await reply.events([{**head, "choices": [], "usage": usage([run])}])

    async def _generate(self, emit: Emit) -> Run:
        if self._offer is None:
            return await self._write_content(self._prompt, emit)
        if (run := await self._write_call(self._offer, emit)) is not None:
            return run
        without_tools = partial(render_prompt, self._service, self._body, None)
        return await self._write_content(await self._service.compute(self._size, without_tools), emit)

    async def _write_content(self, prompt: str, emit: Emit) -> Run:
        text, opening = VisibleText(self._body.stops), self._opening()
        async with self._service.start([prompt], self._body.parameters(), add_special_tokens=False) as [run]:
            async for fresh in run:
                spelt = map(opening.respell, fresh)
                await emit([Piece(text.add(each), [each], text.finish_reason(each)) for each in spelt])
        return run

    async def _write_call(self, offer: ToolOffer, emit: Emit) -> Run | None:
        """None if the model declines to call a tool."""
        reader, opening = CallReader(), Opening(self._service.vocabulary)
        unreported: list[Generation] = []
        grammar = await self._service.compute(self._size, offer.grammar)
        # Stop strings end content. In a call they could only break the JSON.
        parameters = self._body.parameters().model_copy(update={"grammar": grammar, "stop": []})
        async with self._service.start([self._prompt], parameters, add_special_tokens=False) as [run]:
            async for fresh in run:
                unreported += map(opening.respell, fresh)
                arguments = reader.add("".join(each.token.text for each in fresh if not each.token.special))
                finished = reader.complete and fresh[-1].generated_text is not None
                if arguments or finished:
                    await emit(
                        [Piece(arguments, unreported, "tool_calls" if finished else None, reader.name)]
                    )
                    unreported = []
        if reader.name == NO_TOOL:
            return None
        if not reader.complete:
            count = len(run.generations)
            raise tool_error(f"the call was still unfinished after {count} tokens: raise `max_tokens`")
        return run

    def _opening(self) -> Opening:
        last = self._body.messages[-1]
        return Opening(self._service.vocabulary, continues=last.is_open and bool(last.text.strip()))

    def _delta(self, piece: Piece) -> Delta:
        is_first, self._opened = not self._opened, True
        delta: Delta = {"role": "assistant"} if is_first else {}
        if piece.tool is None:
            delta["content"] = piece.text
        elif is_first:
            function: FunctionDelta = {"name": piece.tool, "arguments": piece.text}
            delta["tool_calls"] = [{"index": 0, "id": _call_id(), "type": "function", "function": function}]
        else:
            delta["tool_calls"] = [{"index": 0, "function": {"arguments": piece.text}}]
        return delta

    def _logprobs(self, generations: list[Generation]) -> Logprobs | None:
        if not (self._body.logprobs or self._body.top_logprobs):
            return None
        return {"content": [_token_logprob(generation) for generation in generations]}


def _call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates insist on nine letters or digits


def _token_logprob(generation: Generation) -> TokenLogprob:
    return {
        "token": generation.token.text,
        "logprob": logprob_of(generation.token),
        "top_logprobs": [{"token": each.text, "logprob": logprob_of(each)} for each in generation.top_tokens],
    }
