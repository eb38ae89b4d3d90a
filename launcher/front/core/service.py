"""What a route is given to work with: the model's facts, and a way from prompts to tokens.

A token's way back is short. The batcher's thread puts it in the `RunQueue`'s inbox, the event loop adds it to
its `Run` after the step, and the route, which iterates over that run, writes it to its `Reply`.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from itertools import product

from launcher.adapters.store import Store
from launcher.front.core.adapter_keeper import AdapterKeeper
from launcher.front.core.base_service import BaseService
from launcher.front.core.bodies import BodyT, Document, Options, Parameters, Prompt
from launcher.front.core.callers import Caller
from launcher.front.core.errors import ApiError, invalid
from launcher.front.core.memory_budget import MemoryBudget
from launcher.front.core.output_memory import OutputMemory
from launcher.front.core.run import Listener, Run
from launcher.front.core.run_queue import RunQueue
from launcher.front.core.served_model import ServedModel
from launcher.front.core.validation import check_options, reseeded, sampling_of, shard_request
from launcher.front.core.workers import Workers
from launcher.http_config import HttpConfig
from launcher.limits import (
    BYTES_PER_TOKEN,
    LEAST_MEMORY_BUDGET,
    LEAST_OUTPUT_BUDGET,
    MEMORY_BUDGET_PER_TOKEN,
)
from shard.types import Limits
from shard.wire.client import ShardClient

_GRAMMAR_CHARACTERS = 20_000  # the most that writing out a grammar costs, in characters tokenised


class Service(BaseService):
    queue: RunQueue  # exists while the service is running

    def __init__(self, config: HttpConfig, client: ShardClient) -> None:
        super().__init__(config, client, lambda timeout: self.queue.replicas.check_health(timeout))
        stats = client.stats()
        self.model, self.pool_tokens = ServedModel(config, stats), stats.pool_tokens  # of each replica
        self.tokenizer = self.model.texts().vocabulary.tokenizer  # an adapter's has the same tokens
        prompts, whole = (config.max_concurrent_requests * tokens for tokens in self.limits[1:])
        self.memory = MemoryBudget(max(LEAST_MEMORY_BUDGET, MEMORY_BUDGET_PER_TOKEN * prompts))
        self.output_budget = MemoryBudget(
            max(LEAST_OUTPUT_BUDGET, BYTES_PER_TOKEN * whole), beside_largest=True
        )
        self._client = client
        self._preparation = Preparation(config, self.model, self.limits, self._workers)
        self.output = OutputMemory(config, self.limits)
        self.keeper = AdapterKeeper(Store(config.adapter_store), self.model) if config.adapter_store else None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with super().running(), AsyncExitStack() as stack:
            replicas = [stack.enter_context(ShardClient(path)) for path in self.config.replica_sockets]
            queue = RunQueue(self, replicas or [self._client], self.limits, self.pool_tokens, self.output)
            self.queue = stack.enter_context(closing(queue))
            if self.keeper:
                await stack.enter_async_context(self.keeper.running(queue.replicas.holdings))
            yield

    def health_details(self) -> dict[str, object]:
        replicas = self.queue.replicas
        states = [{"replica": number, "healthy": is_up} for number, is_up in enumerate(replicas.is_up)]
        return {"replicas": states} if replicas.are_several else {}

    async def parse(self, shape: type[BodyT], document: Document) -> BodyT:
        body = await super().parse(shape, document)
        await self.model.begin(document.value)
        return body

    @asynccontextmanager
    async def start(
        self,
        caller: Caller,
        prompts: Sequence[Prompt],
        parameters: Parameters,
        add_special_tokens: bool = True,
    ) -> AsyncIterator[list[Run]]:
        """Queues the runs of each prompt. Leaving the block stops those that have not ended."""
        arrived_at = time.monotonic()
        places = self.queue.places_for(self._preparation.check(prompts, parameters))
        with self.places.hold(caller, places) as claim:
            runs = await self._preparation.runs(prompts, parameters, add_special_tokens)
            self.output.fit(runs, parameters, caller.reserve_output)
            with self.queue.running(runs, claim, arrived_at):
                yield runs

    async def generate(
        self,
        caller: Caller,
        prompts: Sequence[Prompt],
        parameters: Parameters,
        listener: Listener | None = None,
        add_special_tokens: bool = True,
    ) -> list[Run]:
        """Starts the runs and waits for their end. If one fails or the caller is cancelled, all stop."""
        async with self.start(caller, prompts, parameters, add_special_tokens) as runs:
            for run in runs:
                run.listener = listener
            followers = [asyncio.ensure_future(run.follow()) for run in runs]
            try:
                await asyncio.gather(*followers)
            finally:
                for follower in followers:
                    follower.cancel()
        return runs


class Preparation:
    """From a client's prompts and parameters to runs that are ready for the queue."""

    def __init__(self, config: HttpConfig, model: ServedModel, limits: Limits, workers: Workers) -> None:
        self._config = config
        self._model = model
        self._limits = limits
        self._compute = workers.compute

    def check(self, prompts: Sequence[Prompt], parameters: Parameters) -> int:
        """Makes the checks that cost little, and returns the number of runs."""
        check_options(parameters, self._config, self._limits)
        if (name := parameters.adapter_id) and not self._model.knows(name):
            if self._model.takes_adapters:
                raise self._model.not_served(name)
            raise invalid("`adapter_id` is not supported: the server was started without --lora-adapters")
        parameters.adapter_id = self._model.adapter(name)
        if (count := len(prompts) * _copies(parameters)) > (most := self._config.max_concurrent_requests):
            raise invalid(f"the request needs {count} sequences, and --max-concurrent-requests is {most}")
        return count

    async def runs(self, prompts: Sequence[Prompt], parameters: Parameters, special: bool) -> list[Run]:
        cost = _GRAMMAR_CHARACTERS if parameters.grammar else 0
        sampling = await self._compute(cost, partial(sampling_of, parameters))
        vocabulary = self._model.texts(parameters.adapter_id).vocabulary
        if parameters.adapter_id:
            parameters = parameters.model_copy(
                update={"adapter_id": self._model.shards_name(parameters.adapter_id)}
            )
        request_for = partial(shard_request, vocabulary, self._limits, parameters, sampling, special)
        requests = []
        for number, prompt in enumerate(prompts, 1):
            try:
                requests.append(await self._compute(len(prompt), partial(request_for, prompt)))
            except ApiError as error:
                error.args = (f"{error} (prompt {number} of {len(prompts)})",) if prompts[1:] else error.args
                raise
        seed, copies = parameters.seed, range(_copies(parameters))
        return [
            Run(index, reseeded(request, None if seed is None else seed + copy), length, None)
            for index, ((request, length), copy) in enumerate(product(requests, copies))
        ]


def _copies(parameters: Parameters) -> int:
    return parameters.n if isinstance(parameters, Options) else parameters.best_of
