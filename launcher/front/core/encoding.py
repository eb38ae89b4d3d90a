"""What a route of a task that generates nothing is given to work with: a way from windows to scores."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from launcher.front.core.base_service import BaseService
from launcher.front.core.encoder_replicas import EncoderReplicas
from launcher.front.core.errors import ApiError
from launcher.front.core.window_batcher import WindowBatcher
from launcher.http_config import HttpConfig
from shard.backends.base import Rows, Window
from shard.checkpoint.spec import ModelSpec
from shard.tasks import CALL_TOKENS, TASKS
from shard.wire.client import ShardClient, ShardError


class EncodingService(BaseService):
    failure_type = "encoder"
    _replicas: EncoderReplicas  # exists while the service is running

    def __init__(self, config: HttpConfig, client: ShardClient) -> None:
        super().__init__(config, client, lambda timeout: self._replicas.check_health(timeout))
        self.tokenizer = Tokenizer.from_file(str(Path(config.tokenizer_dir, "tokenizer.json")))
        self.spec = ModelSpec.read(config.tokenizer_dir, TASKS[config.task])
        self.vocab_size = self.spec.outline.vocab_size
        self._client, most_tokens = client, CALL_TOKENS if self.spec.task.pools else math.inf
        calls = len(config.replica_sockets) or 1
        self._batcher = WindowBatcher(self._call_encoder, self.limits.slots, most_tokens, calls)
        self.metrics.gauge("queue_size", "Windows waiting for the encoder", lambda: self._batcher.waiting)
        self.metrics.gauge("batch_current_size", "Windows in the encoder", lambda: self._batcher.running)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with super().running():
            with ExitStack() as stack:
                clients = [stack.enter_context(ShardClient(path)) for path in self.config.replica_sockets]
                self._replicas = EncoderReplicas(clients or [self._client])
                for number in range(len(clients)):
                    stack.callback(asyncio.create_task(self._replicas.watch(number)).cancel)
                yield

    def health_details(self) -> dict[str, object]:
        states = [{"replica": number, "healthy": is_up} for number, is_up in enumerate(self._replicas.is_up)]
        return {"replicas": states} if self._replicas.are_several else {}

    async def encode(self, windows: Iterator[Window], count: int) -> list[Rows]:
        scores = await self._batcher.encode(windows, count)
        if not all(np.isfinite(each).all() for each in scores):
            raise self._failed(
                "its scores are not finite. If it computes in float16, serve it in another --dtype"
            )
        return scores

    async def _call_encoder(self, windows: Sequence[Window]) -> list[Rows]:
        started = time.monotonic()
        try:
            scores = await self._replicas.encode(windows)
        except ShardError as error:
            self.metrics.record_step("encode", None, time.monotonic() - started)
            raise self._failed(str(error)) from None
        self.metrics.record_encoding(len(windows), time.monotonic() - started)
        return scores

    def _failed(self, cause: str) -> ApiError:
        return ApiError(424, self.failure_type, f"The encoder failed: {cause}")
