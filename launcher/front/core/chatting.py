"""From a conversation to its answers, piece by piece. Every API's chat stands on this."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import cast

from launcher.chat.answers import Answer, Piece
from launcher.chat.conversation import Conversation
from launcher.chat.errors import AnswerError
from launcher.chat.model import Turn
from launcher.chat.templates import Json
from launcher.front.core.bodies import Document, Options
from launcher.front.core.errors import CutCallError
from launcher.front.core.reply_writer import Reply
from launcher.front.core.run import Run
from launcher.front.core.service import Service
from launcher.limits import read_json

Tell = Callable[[int, list[Piece]], Awaitable[None]]
"""Awaited with an answer's index and its new pieces, of which there are none while a call is held."""

# In characters that could be tokenised in the same time.
_COST_OF_A_TOOL = 2000
_COST_OF_A_CHECK = 100_000


def call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates insist on nine letters or digits


def arguments_of(tool: str, text: str) -> Json:
    """For a reply that has them as a part of its own JSON. Raises AnswerError."""
    try:
        arguments, _ = read_json(text.encode())
        json.dumps(arguments, allow_nan=False)
    except ValueError as error:
        raise AnswerError(
            f"the model's call of {tool} cannot be read ({error}): send the request again"
        ) from None
    return cast(Json, arguments)


async def prompt_of(
    service: Service, document: Document, conversation: Conversation, adapter: str | None
) -> str:
    model = service.model.texts(adapter).chat
    return (await service.compute(document.size, partial(model.prompt, conversation))).text


class Chatting:
    """`runs` and `answers` have an entry for each of the `n` choices, once `start` is entered.

    If the request limits its tokens, a call is told only once it is whole.
    """

    def __init__(self, service: Service, document: Document, turn: Turn, options: Options) -> None:
        self.prompt = turn.prompt
        self.runs: list[Run] = []
        self.answers: list[Answer] = []
        self._last_calls: dict[int, int] = {}  # the last of which each answer has told any text
        self._service, self._caller, self._turn = service, document.caller, turn
        asked = {"frames": turn.frames, "grammar_after": turn.grammar_after, "shard_stops": turn.shard_stops}
        self._options = options.model_copy(update=asked)

    @classmethod
    async def of(
        cls, service: Service, document: Document, reply: Reply, conversation: Conversation, options: Options
    ) -> "Chatting":
        model = service.model.texts(options.adapter_id).chat
        cost = document.size + _COST_OF_A_TOOL * len(conversation.offer.tools if conversation.offer else ())
        turn = await service.compute(cost, partial(Turn, model, conversation))
        reply.reserve(len(turn.prompt) + sum(frame.characters for frame in turn.frames))
        return cls(service, document, turn, options)

    @asynccontextmanager
    async def start(self) -> AsyncIterator[None]:
        async with self._service.start(
            self._caller, [self.prompt], self._options, add_special_tokens=False
        ) as runs:
            self.runs, self.answers = runs, [self._turn.answer() for _ in runs]
            yield

    async def follow(self, tell: Tell) -> None:
        """Returns when every answer has ended. If one fails, all stop."""
        followers = [asyncio.ensure_future(self._follow(index, tell)) for index in range(len(self.runs))]
        try:
            await asyncio.gather(*followers)
        finally:
            for follower in followers:
                follower.cancel()

    def check_told_calls(self) -> None:
        """For a stream's end. An error is all that keeps some clients from running the start of a call."""
        for index, call in self._last_calls.items():
            run, answer = self.runs[index], self.answers[index]
            if call >= answer.whole_calls:
                raise CutCallError(is_full=answer.tokens >= run.request.max_new_tokens)

    async def _follow(self, index: int, tell: Tell) -> None:
        run, answer = self.runs[index], self.answers[index]
        held = HeldCall(self._options.lists_tokens) if self._options.max_new_tokens else None
        async for fresh in run:
            pieces: list[Piece] = []
            for generation in fresh:
                pieces += await self._service.compute(
                    _COST_OF_A_CHECK * answer.may_wait, partial(answer.add, generation)
                )
                if answer.finish_reason:
                    run.generations.truncate(answer.tokens)
                    self._service.queue.stop(run)
                    break
            ready = held.add(pieces, answer.whole_calls) if held else pieces
            if calls := [piece.call for piece in ready if piece.tool and piece.text]:
                self._last_calls[index] = calls[-1]
            if pieces or ready:
                await tell(index, ready)
            if answer.finish_reason:
                return


class HeldCall:
    """Keeps an unfinished call from a client, since some mend a call's cut JSON and then run it."""

    def __init__(self, keeps_tokens: bool) -> None:
        self._keeps_tokens = keeps_tokens  # their records are large, and only logprobs need them
        self._pieces: list[Piece] = []

    def add(self, pieces: Iterable[Piece], whole_calls: int) -> list[Piece]:
        """Those that may go on. A call's come together, and a cut call leaves one piece with no text."""
        ready = []
        for piece in pieces:
            if self._pieces and self._pieces[0].source != piece.source:
                ready += self._release(whole_calls)
            if piece.tool is None:
                ready.append(piece)
            else:
                self._pieces.append(piece if self._keeps_tokens else piece._replace(generations=[]))
        if self._pieces and (self._pieces[-1].call < whole_calls or self._pieces[-1].finish_reason):
            ready += self._release(whole_calls)
        return ready

    def _release(self, whole_calls: int) -> list[Piece]:
        held, self._pieces = self._pieces, []
        if held[-1].call < whole_calls:
            return held
        return [
            held[-1]._replace(text="", generations=[each for piece in held for each in piece.generations])
        ]
