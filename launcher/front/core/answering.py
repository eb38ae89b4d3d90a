"""From a conversation to its answers, piece by piece. Every API's chat stands on this."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from launcher.chat.answers import Answer, Piece
from launcher.chat.conversation import Conversation
from launcher.chat.model import Turn
from launcher.front.core.bodies import Document, Options
from launcher.front.core.reply_writer import Reply
from launcher.front.core.run import Run
from launcher.front.core.service import Service

Tell = Callable[[int, list[Piece]], Awaitable[None]]
"""Awaited with an answer's index and its new pieces."""

# In characters that could be tokenised in the same time.
_COST_OF_A_TOOL = 2000
_COST_OF_A_CHECK = 100_000


def call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates insist on nine letters or digits


async def prompt_of(
    service: Service, document: Document, conversation: Conversation, adapter: str | None
) -> str:
    model = service.model.texts(adapter).chat
    return (await service.compute(document.size, partial(model.prompt, conversation))).text


class Answering:
    """`runs` and `answers` have an entry for each of the `n` choices, once `start` is entered."""

    def __init__(self, service: Service, document: Document, turn: Turn, options: Options) -> None:
        self.prompt = turn.prompt
        self.runs: list[Run] = []
        self.answers: list[Answer] = []
        self._service, self._caller, self._turn = service, document.caller, turn
        asked = {"frames": turn.frames, "grammar_after": turn.grammar_after, "shard_stops": turn.shard_stops}
        self._options = options.model_copy(update=asked)

    @classmethod
    async def of(
        cls, service: Service, document: Document, reply: Reply, conversation: Conversation, options: Options
    ) -> "Answering":
        model = service.model.texts(options.adapter_id).chat
        cost = document.size + _COST_OF_A_TOOL * len(conversation.offer.tools if conversation.offer else ())
        turn = await service.compute(cost, partial(Turn, model, conversation))
        reply.reserve(len(turn.prompt) + sum(len(frame.rules) + len(frame.guide) for frame in turn.frames))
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

    async def _follow(self, index: int, tell: Tell) -> None:
        run, answer = self.runs[index], self.answers[index]
        async for fresh in run:
            pieces: list[Piece] = []
            for generation in fresh:
                pieces += await self._service.compute(
                    _COST_OF_A_CHECK * answer.may_wait, partial(answer.add, generation)
                )
                if answer.finish_reason:
                    run.generations.truncate(answer.tokens)
                    self._service.queue.stop(run)
                    return await tell(index, pieces)
            if pieces:
                await tell(index, pieces)
        return None
