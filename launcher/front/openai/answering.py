"""From a chat to its answers, piece by piece. Chat completions and responses both stand on this."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from launcher.front.core.bodies import Document
from launcher.front.core.chat_prompts import ChatPrompt, ChatRequest, write_prompt
from launcher.front.core.errors import generation_error
from launcher.front.core.run import Run
from launcher.front.core.service import Service
from launcher.front.openai.answers import Answer, Piece
from launcher.front.openai.bodies import ChatBody
from launcher.front.openai.call_finder import CallFinder, CallHeads
from launcher.front.openai.thinking import Phase, Thinking
from launcher.front.openai.tools import ToolOffer
from launcher.front.openai.visible_text import Opening
from shard.types import Embedding

Tell = Callable[[int, list[Piece]], Awaitable[None]]
"""Awaited with an answer's index and its new pieces."""

_CHARACTERS_PER_TOOL = 2000  # the least that a tool's grammar may cost, in characters tokenised


def chat_prompt(service: Service, body: ChatBody, offer: ToolOffer | None) -> ChatPrompt:
    variables = body.chat_template_kwargs
    if body.add_generation_prompt is not None:
        variables = {**variables, "add_generation_prompt": body.add_generation_prompt}
    tools, instruction = (offer.listing(), offer.instruction()) if offer else (None, "")
    request = ChatRequest(
        body.messages, variables, body.continues, tools, instruction, body.tool_prompt or ""
    )
    return write_prompt(service.model.texts(service.model.adapter(body.model)).templates, request)


def call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates insist on nine letters or digits


class Answering:
    """`runs` and `answers` have an entry for each of the `n` choices, once `start` is entered."""

    def __init__(
        self,
        service: Service,
        body: ChatBody,
        document: Document,
        offer: ToolOffer | None,
        prompt: ChatPrompt,
    ) -> None:
        self.model = service.model.answering(body.model)
        self.runs: list[Run] = []
        self.answers: list[Answer] = []
        self._service = service
        self._body = body
        self._size, self._caller = document.size, document.caller
        self._offer = offer
        self._prompt = prompt
        self._heads: CallHeads | None = None
        self._options = body.options(service.model)

    @asynccontextmanager
    async def start(self) -> AsyncIterator[None]:
        cost = self._size + _CHARACTERS_PER_TOOL * len(self._offer.functions) if self._offer else 0
        await self._service.compute(cost, self._prepare)
        async with self._service.start(
            self._caller, [self._prompt.text], self._options, add_special_tokens=False
        ) as runs:
            self.runs, self.answers = list(runs), [self._answer() for _ in runs]
            yield

    async def follow(self, tell: Tell) -> None:
        """Returns when every answer has ended. If one fails, all stop."""
        followers = [asyncio.ensure_future(self._follow(index, tell)) for index in range(len(self.runs))]
        try:
            await asyncio.gather(*followers)
        finally:
            for follower in followers:
                follower.cancel()

    def _prepare(self) -> None:
        options, thinking = self._options, self._thinking()
        if self._offer:
            self._heads = CallHeads(self._offer, self._prompt.calls)
            options.grammar = self._offer.grammar(self._prompt.calls)
            options.embedding = self._offer.embedding(self._prompt.calls)
        if thinking and options.has_grammar:
            self._wait_for(thinking)
        # Stop strings end content. In a call they could only break the JSON, and thinking is not the reply.
        options.shard_stops = not (self._offer or thinking)

    def _wait_for(self, thinking: Thinking) -> None:
        """Starts the grammar after the thinking, and after the blank line that models leave there."""
        embedding = self._options.embedding or Embedding()
        is_harmless = (
            embedding.waits and embedding.repeats
        )  # it can only mend a call that the thinking quotes
        if thinking.phase is Phase.THINKING or (thinking.phase is Phase.UNDECIDED and not is_harmless):
            self._options.grammar_after = thinking.tags[1]
            gaps = tuple(gap + opening for gap in ("\n", "\n\n") for opening in ("", *embedding.openings))
            self._options.embedding = embedding._replace(openings=embedding.openings + gaps)

    def _thinking(self) -> Thinking | None:
        if not self._service.config.reasoning:
            return None
        continued = self._body.messages[-1] if self._body.continues else None
        return Thinking(self._service.tokenizer, self._prompt.text, continued)

    def _answer(self) -> Answer:
        continues = self._body.continues and bool(self._body.messages[-1].text.strip())
        finder = CallFinder(self._heads, self._offer.is_binding) if self._heads and self._offer else None
        # A pattern says for itself whether the text begins with a space.
        has_pattern = (grammar := self._options.grammar) is not None and grammar.type == "regex"
        vocabulary = self._service.model.texts(self._options.adapter_id).vocabulary
        opening = Opening(vocabulary, continues or has_pattern)
        return Answer(opening, self._body.visible_text(), self._thinking(), finder)

    async def _follow(self, index: int, tell: Tell) -> None:
        if await self._read(index, tell, must_think=bool(self._options.grammar_after)):
            return
        # The grammar waits for the end of thinking that never began, so the answer starts again under it.
        first = self.runs[index].request
        embedding = self._offer.embedding(self._prompt.calls) if self._offer else None
        again = {"grammar_after": "", "embedding": embedding, "n": 1}
        as_before = {"seed": first.sampling.seed, "max_new_tokens": first.max_new_tokens}
        options = self._options.model_copy(update=again | as_before)
        async with self._service.start(
            self._caller, [self._prompt.text], options, add_special_tokens=False
        ) as [run]:
            self.runs[index], self.answers[index] = run, self._answer()
            await self._read(index, tell, must_think=False)

    async def _read(self, index: int, tell: Tell, must_think: bool) -> bool:
        """False, with nothing told, if the model had to think first and did not."""
        run, answer = self.runs[index], self.answers[index]
        async for fresh in run:
            pieces: list[Piece] = []
            for generation in fresh:
                pieces += answer.add(generation)
                if must_think and answer.skipped_thinking:
                    self._service.queue.cancel(run)
                    return False
                if answer.finish_reason:
                    run.generations.truncate(answer.tokens)
                    self._service.queue.stop(run)
                    self._check_ending(answer, generation.token.id)
                    await tell(index, pieces)
                    return True
            if pieces:
                await tell(index, pieces)
        return True

    def _check_ending(self, answer: Answer, last_token: int) -> None:
        """No grammar holds the thinking, so a model can end there and never give what the client demands."""
        is_bound = self._offer.is_binding if self._offer else self._options.has_grammar
        if is_bound and answer.ended_in_thought and last_token not in self._options.stop_token_ids:
            raise generation_error(
                "the model ended inside its thinking, before the call or the format that was asked for: "
                "send the request again, or turn thinking off in `chat_template_kwargs`"
            )
