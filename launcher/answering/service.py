"""From a request's body to its answers."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from loguru import logger
from tokenizers import Tokenizer

from launcher.answering.batcher import WindowBatcher
from launcher.answering.bodies import MAX_WINDOWS, Asked, read_body
from launcher.front.core.base_service import BaseService
from launcher.front.core.bodies import Document
from launcher.front.core.errors import ApiError, invalid
from launcher.front.core.health import HealthCheck
from launcher.front.core.metrics import Metrics
from launcher.front.core.reply_writer import Reply
from launcher.front.core.request_ids import request_id
from launcher.front.core.workers import Worker
from launcher.http_config import HttpConfig
from launcher.limits import LEAST_MEMORY_BUDGET
from shard.answering.model import EncoderModel
from shard.answering.spans import Answer, Search, best_answers
from shard.answering.windows import Logits, Passage, Window
from shard.answering.wire import EncoderClient
from shard.checkpoint.tokenizer import FAST
from shard.config import ShardConfig
from shard.types import Limits, RequestError, Step
from shard.wire.client import ShardError

_BYTES_PER_TOKEN = 32  # of a window: its tokens with their offsets, and their logits
_SPANS_PER_CHARACTER = 50  # that can be scored in the time that one character takes to tokenise


class AnswerMetrics(Metrics):
    def record_batch(self, windows: int, seconds: float) -> None:
        self.record_step("encode", Step([], None, forward_ns=round(seconds * 1e9)), seconds)
        self._joined.observe(windows)

    def record_request(self, tokens: int, validation: float, total: float) -> None:
        self._input_length.observe(tokens)
        self._validation.observe(validation)
        self._total.observe(total)


class AnswerService(BaseService):
    metrics: AnswerMetrics

    def __init__(self, config: HttpConfig, encoder: ShardConfig, client: EncoderClient) -> None:
        self.encoder = encoder
        self.tokenizer = Tokenizer.from_file(str(Path(config.tokenizer_dir, FAST)))
        self.limits = Limits(encoder.max_batch_size, encoder.max_input_tokens, encoder.max_total_tokens)
        super().__init__(config, HealthCheck(client.health), AnswerMetrics(self.limits), LEAST_MEMORY_BUDGET)
        self._vocab_size = EncoderModel.read(encoder.model_dir).vocab_size
        self._encode, self._caller = client.encode, Worker("encoder")
        self._batcher = WindowBatcher(self._call_encoder, encoder.max_batch_size)
        self.metrics.gauge("queue_size", "Windows waiting for the encoder", lambda: self._batcher.waiting)
        self.metrics.gauge("batch_current_size", "Windows in the encoder", lambda: self._batcher.running)

    async def answer(self, document: Document, reply: Reply) -> None:
        with self.places.hold(document.caller):
            answers = await self._answers(document, reply)
        # Like the pipeline behind the toolkit, give one answer or one question's result without a list.
        results = [each[0] if len(each) == 1 else each for each in answers]
        await reply.json(results[0] if len(results) == 1 else results)

    async def _answers(self, document: Document, reply: Reply) -> list[list[Answer]]:
        arrived_at = time.monotonic()
        most = self.config.max_client_batch_size
        asked = await self.compute(document.size // 10, partial(read_body, document.value, most))
        characters = sum(len(question) + len(context) for question, context in asked.pairs)
        passages = await self.compute(characters, partial(self._passages, asked))
        windows = sum(map(len, passages))
        tokens = sum(len(passage) * passage.window(0).shape[1] for passage in passages)
        reply.reserve(tokens * _BYTES_PER_TOKEN)
        validation = time.monotonic() - arrived_at

        logits = await self._batcher.encode(passages)

        search = asked.parameters.search
        spans = tokens * min(search.max_answer_len, self.limits.max_input_tokens)
        cost = spans // _SPANS_PER_CHARACTER + windows * search.top_k * 10
        answers = await self.compute(cost, partial(_search_all, passages, logits, search))
        seconds = time.monotonic() - arrived_at
        self.metrics.record_request(tokens, validation, seconds)
        logger.info(
            f"Request {request_id.get()}: Answered {len(passages)} question(s) "
            f"from {windows} window(s) in {seconds:.3f} s"
        )
        return answers

    def _passages(self, asked: Asked) -> list[Passage]:
        longest = self.limits.max_input_tokens
        length, stride = asked.parameters.max_seq_len or longest, asked.parameters.doc_stride
        if length > longest:
            raise invalid(f"`max_seq_len` must be at most {longest} (--max-input-tokens), and is {length}")
        passages = []
        for number, (question, context) in enumerate(asked.pairs, 1):
            try:
                passages.append(Passage(self.tokenizer, question, context, length, stride))
            except RequestError as error:
                raise invalid(str(error) + (f" (in question {number})" if asked.pairs[1:] else "")) from None
            if (unknown := int(passages[-1].tokens[0].max())) >= self._vocab_size:
                raise invalid(f"the model has no embedding for `{self.tokenizer.id_to_token(unknown)}`")
        if (windows := sum(map(len, passages))) > MAX_WINDOWS:
            raise invalid(
                f"a request may take at most {MAX_WINDOWS} windows, and this takes {windows}: "
                "lower `doc_stride`, or split the context over several requests"
            )
        return passages

    async def _call_encoder(self, windows: Sequence[Window]) -> list[Logits]:
        started = time.monotonic()
        try:
            logits = await self._caller.run(partial(self._encode, windows))
        except ShardError as error:
            self.metrics.record_step("encode", None, time.monotonic() - started)
            raise _failed(str(error)) from None
        self.metrics.record_batch(len(windows), time.monotonic() - started)
        return logits


def _search_all(passages: list[Passage], logits: list[list[Logits]], search: Search) -> list[list[Answer]]:
    if not all(np.isfinite(scores).all() for each in logits for scores in each):
        raise _failed("its scores are not finite. If it computes in float16, serve it in another --dtype")
    return [best_answers(passage, each, search) for passage, each in zip(passages, logits, strict=True)]


def _failed(cause: str) -> ApiError:
    return ApiError(424, "encoder", f"The encoder failed: {cause}")
