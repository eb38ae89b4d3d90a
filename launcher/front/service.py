"""What every route shares: admission, tokenising, and the hand-over from the batcher's thread."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from loguru import logger

from launcher.batcher import Batcher
from launcher.front.bodies import BodyT, Document, Parameters, parse
from launcher.front.errors import invalid, overloaded
from launcher.front.health import HealthCheck
from launcher.front.metrics import Metrics
from launcher.front.openai.templates import ChatTemplates
from launcher.front.runs import Listener, Run, Timings
from launcher.front.validation import check_options, prompt_length, sampling_of, token_budget
from launcher.http_config import HttpConfig
from shard.text import Vocabulary
from shard.types import Generation, Request, Step
from shard.wire.client import ShardClient, ShardError

VALIDATION_WORKERS = 2
_INLINE_CHARACTERS = 2000  # about a millisecond of tokenising

T = TypeVar("T")


class Service:
    def __init__(self, config: HttpConfig, client: ShardClient) -> None:
        self.config = config
        self.tokenizer = Vocabulary.load(Path(config.tokenizer_dir)).tokenizer
        self.templates = ChatTemplates.load(Path(config.tokenizer_dir))
        self.shard = client.info()
        self.limits = client.limits()
        self.health = HealthCheck(client.health)
        self.metrics = Metrics(self.limits)
        self._batcher = Batcher(client, self.limits, config.max_batch_prefill_tokens, self._on_step)
        self._workers = ThreadPoolExecutor(VALIDATION_WORKERS, thread_name_prefix="validation")
        self._inbox: deque[tuple[Run, Generation | ShardError]] = deque()
        self._admitted = 0
        self.metrics.gauge("queue_size", "Requests waiting for a slot", lambda: self._batcher.queue_size)
        self.metrics.gauge("batch_current_size", "Slots in use", lambda: self._batcher.batch_size)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        with self._workers, self._batcher:
            yield

    async def compute(self, characters: int, work: Callable[[], T]) -> T:
        """Does work on a text of this length, off the event loop if it could hold up other clients."""
        if characters <= _INLINE_CHARACTERS:
            return work()
        return await self._loop.run_in_executor(self._workers, work)

    async def parse(self, shape: type[BodyT], document: Document) -> BodyT:
        # A byte costs about a tenth as much to check as to tokenise.
        return await self.compute(document.size // 10, partial(parse, shape, document.value))

    async def generate(
        self,
        prompts: Sequence[str],
        parameters: Parameters,
        listener: Listener | None = None,
        add_special_tokens: bool = True,
    ) -> list[Run]:
        """Runs `best_of` sequences for each prompt. If one fails or the caller is cancelled, all stop."""
        arrived_at = time.monotonic()
        check_options(parameters, self.config, self.limits)
        count = len(prompts) * parameters.best_of
        most = self.config.max_concurrent_requests
        if count > most:
            raise invalid(f"the request needs {count} sequences, and --max-concurrent-requests is {most}")
        if self._admitted + count > most:
            raise overloaded()
        self._admitted += count
        try:
            runs = [
                Run(index, *await self._validate(prompt, parameters, add_special_tokens), listener)
                for index, prompt in enumerate(list(prompts) * parameters.best_of)
            ]
            await self._run_together(runs, arrived_at)
        finally:
            self._admitted -= count
        return runs

    async def _validate(self, prompt: str, parameters: Parameters, special: bool) -> tuple[Request, int]:
        sampling = sampling_of(parameters)
        longest = self.limits.max_input_tokens
        measure = partial(prompt_length, self.tokenizer, prompt, special, parameters.truncate, longest)
        length = await self.compute(len(prompt), measure)
        request = Request(
            id=0,
            inputs=prompt,
            max_new_tokens=token_budget(length, parameters.max_new_tokens, self.limits),
            sampling=sampling,
            truncate=parameters.truncate or longest,
            stop_sequences=tuple(parameters.stop),
            prefill_logprobs=parameters.decoder_input_details,
            top_n_tokens=parameters.top_n_tokens,
            add_special_tokens=special,
        )
        return request, length

    async def _run_together(self, runs: list[Run], arrived_at: float) -> None:
        tasks = [asyncio.ensure_future(self._run(run, arrived_at)) for run in runs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _run(self, run: Run, arrived_at: float) -> None:
        ticket = self._batcher.submit(run.request, partial(self._on_event, run), run.input_length)
        try:
            await run.follow()
        finally:
            if run.ended_at is None:
                ticket.cancel()
        assert ticket.started_at is not None and run.ended_at is not None
        run.timings = Timings(
            validation=ticket.queued_at - arrived_at,
            queue=ticket.started_at - ticket.queued_at,
            inference=run.ended_at - ticket.started_at,
        )
        self.metrics.record_run(run)
        logger.info(
            f"Generated {len(run.generations)} tokens after {run.input_length} in {run.timings.total:.3f} s"
            f" ({run.timings.queue:.3f} s queued): {run.result.finish_reason.name.lower()}"
        )

    # The next two run on the batcher's thread, between steps, so they only hand over.

    def _on_event(self, run: Run, event: Generation | ShardError) -> None:
        self._inbox.append((run, event))
        if isinstance(event, ShardError):  # may come outside any step
            self._loop.call_soon_threadsafe(self._deliver)

    def _on_step(self, method: str, step: Step | None, seconds: float) -> None:
        self._loop.call_soon_threadsafe(self._finish_step, method, step, seconds)

    def _finish_step(self, method: str, step: Step | None, seconds: float) -> None:
        self._deliver()
        self.metrics.record_step(method, step, seconds)

    def _deliver(self) -> None:
        while self._inbox:
            run, event = self._inbox.popleft()
            run.take(event)
