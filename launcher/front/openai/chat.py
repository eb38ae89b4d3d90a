"""/v1/chat/completions and /chat_tokenize. A plain reply is the sum of the pieces of a stream."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from launcher.chat.answers import Piece
from launcher.front.core.bodies import Document
from launcher.front.core.chatting import Chatting, call_id, prompt_of
from launcher.front.core.reply_writer import Reply, compute_headers, reply_cost, timing_headers, to_json
from launcher.front.core.run import TokenLog
from launcher.front.core.service import Service
from launcher.front.core.token_spans import token_spans
from launcher.front.core.validation import kept_tokens
from launcher.front.openai.bodies import ChatBody
from launcher.front.openai.completions import envelope, reply_json, usage
from launcher.front.openai.replies import (
    CalledFunction,
    ChatChoice,
    ChatEnvelope,
    ChatEvent,
    ChatEventChoice,
    Delta,
    Envelope,
    FunctionDelta,
    Logprobs,
    OutputMessage,
    TokenIds,
    chat_logprob,
)
from launcher.front.openai.token_ids import logprobs_by_id, prompt_ids
from shard.types import Generation

_EVENTS_AT_ONCE = 64  # bounds one write of a call that was held


async def chat_completions(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(ChatBody, document)
    chatting = await Chatting.of(service, document, reply, body.conversation(), body.options(service.model))
    chat = Chat(service, body, chatting)
    await (chat.stream(reply) if body.stream else chat.answer(reply))


async def chat_tokenize(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(ChatBody, document)
    adapter = service.model.adapter(body.model)
    prompt = await prompt_of(service, document, body.conversation(), adapter)
    kept = kept_tokens(body.parameters(), service.limits)
    spans = await token_spans(service, document.caller, adapter, prompt, False, reply, kept)
    await reply.json_text(f'{{"tokenize_response":{spans},"templated_text":{to_json(prompt)}}}')


class _Choice:
    """The pieces of a plain reply, joined as they come, since a record for each token is large."""

    def __init__(self, keeps_tokens: bool) -> None:
        self.generations = TokenLog()
        self._keeps_tokens = keeps_tokens
        self._parts: list[tuple[Piece, bytearray]] = []

    def add(self, piece: Piece) -> None:
        is_continued = self._parts and self._parts[-1][0].source == piece.source
        text = self._parts.pop()[1] if is_continued else bytearray()
        text += piece.text.encode()
        self._parts.append((piece, text))
        for generation in piece.generations if self._keeps_tokens else ():
            self.generations.append(generation)

    @property
    def pieces(self) -> list[Piece]:
        return [last._replace(text=text.decode()) for last, text in self._parts]


class Chat:
    def __init__(self, service: Service, body: ChatBody, chatting: Chatting) -> None:
        self._service = service
        self._body = body
        self._model = service.model.answering(body.model)
        self._has_logprobs = body.logprobs or body.top_logprobs > 0
        self._chatting = chatting
        self._prompt_cost = len(chatting.prompt) if body.return_token_ids else 0
        self._calls_begun: dict[int, int] = {}  # by each choice that has had a chunk

    async def answer(self, reply: Reply) -> None:
        choices = [_Choice(self._has_logprobs) for _ in range(self._body.n)]

        async def keep(index: int, fresh: list[Piece]) -> None:
            for piece in fresh:
                choices[index].add(piece)

        async with self._chatting.start():
            await self._chatting.follow(keep)
        runs = self._chatting.runs

        def whole() -> list[str]:
            head = self._with_prompt(envelope("chat.completion", "chatcmpl", self._model))
            written = [to_json(self._choice(index, choice)) for index, choice in enumerate(choices)]
            return reply_json(head, written, usage(runs, len(runs)))

        content = await self._service.compute(reply_cost(runs) + self._prompt_cost, whole)
        await reply.json_parts(content, timing_headers(self._service, runs))

    async def stream(self, reply: Reply) -> None:
        chatting, options = self._chatting, self._body.stream_options
        head = envelope("chat.completion.chunk", "chatcmpl", self._model)

        first_head: list[ChatEnvelope] = []

        def event(index: int, piece: Piece) -> ChatEvent:
            choice: ChatEventChoice = {
                "index": index,
                "delta": self._delta(index, piece),
                "logprobs": self._logprobs(piece.generations),
                "finish_reason": piece.finish_reason,
                **self._token_ids(piece.generations),
            }
            counts = None
            if options.continuous_usage_stats:
                counts = usage([chatting.runs[index]], generated=piece.tokens)
            return {**(first_head.pop() if first_head else head), "choices": [choice], "usage": counts}

        async def send(index: int, fresh: list[Piece]) -> None:
            for start in range(0, len(fresh) or 1, _EVENTS_AT_ONCE):  # with none, the stream only begins
                await reply.events([event(index, piece) for piece in fresh[start : start + _EVENTS_AT_ONCE]])

        async def pulse() -> None:
            going = [(index, each) for index, each in enumerate(chatting.answers) if not each.finish_reason]
            await reply.events(
                [event(index, Piece("", [], None, tokens=each.tokens)) for index, each in going]
            )

        reply.plan_stream(compute_headers(self._service, [chatting.prompt]))
        async with chatting.start():
            first_head.append(await self._service.compute(self._prompt_cost, lambda: self._with_prompt(head)))
            reply.pulse = pulse
            await chatting.follow(send)
        if options.include_usage:
            await reply.events([{**head, "choices": [], "usage": usage(chatting.runs, self._body.n)}])
        chatting.check_told_calls()

    def _choice(self, index: int, choice: _Choice) -> ChatChoice:
        pieces = choice.pieces
        message: OutputMessage = {"role": "assistant", "content": None}
        if thought := "".join(piece.text for piece in pieces if piece.is_thought):
            message["reasoning_content"] = thought
        content = "".join(piece.text for piece in pieces if not piece.is_thought and piece.tool is None)
        whole_calls = self._chatting.answers[index].whole_calls
        message["content"] = content or (None if whole_calls else "")
        for (call, name), parts in groupby(pieces, lambda piece: (piece.call, piece.tool)):
            if name is not None and call < whole_calls:
                arguments = "".join(part.text for part in parts)
                function: CalledFunction = {"description": None, "name": name, "arguments": arguments}
                calls = message.setdefault("tool_calls", [])
                calls.append({"id": call_id(), "type": "function", "function": function})
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(choice.generations),
            "finish_reason": pieces[-1].finish_reason or "stop",
            **self._token_ids(self._chatting.runs[index].generations),
        }

    def _with_prompt(self, head: Envelope) -> ChatEnvelope:
        if not self._body.return_token_ids:
            return {**head}
        model = self._service.model
        ids = prompt_ids(model.texts(model.adapter(self._body.model)).vocabulary, self._chatting.runs[0])
        return {**head, "prompt_token_ids": ids, "prompt_text": self._chatting.prompt}

    def _token_ids(self, generations: Sequence[Generation]) -> TokenIds:
        if not self._body.return_token_ids:
            return {}
        tokens = [generation.token for generation in generations]
        ids: TokenIds = {"token_ids": [token.id for token in tokens]}
        if self._has_logprobs:
            ids["logprobs_by_id"] = logprobs_by_id(tokens, (each.top_tokens for each in generations))
        return ids

    def _delta(self, index: int, piece: Piece) -> Delta:
        delta: Delta = {} if index in self._calls_begun else {"role": "assistant"}
        begun = self._calls_begun.setdefault(index, 0)
        if piece.is_thought:
            delta["reasoning_content"] = piece.text
        elif piece.tool is None or (piece.call == begun and not piece.text):  # or all that a cut call leaves
            delta["content"] = piece.text
        elif piece.call == begun:
            self._calls_begun[index] += 1
            function: FunctionDelta = {"name": piece.tool, "arguments": piece.text}
            delta["tool_calls"] = [
                {"index": begun, "id": call_id(), "type": "function", "function": function}
            ]
        else:
            delta["tool_calls"] = [{"index": piece.call, "function": {"arguments": piece.text}}]
        return delta

    def _logprobs(self, generations: Iterable[Generation]) -> Logprobs | None:
        if not self._has_logprobs:
            return None
        return {"content": [chat_logprob(self._service.tokenizer, each) for each in generations]}
