"""What these routes are given to work with: a way from texts to their vectors."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from loguru import logger

from launcher.chat.templates import ChatTemplates
from launcher.chat.text_template import TextTemplate
from launcher.front.core.bodies import Document
from launcher.front.core.encoding import EncodingService
from launcher.front.core.errors import invalid
from launcher.front.core.memory_budget import MemoryBudget
from launcher.front.core.model_names import ModelNames
from launcher.front.core.reply_writer import Reply, json_array, to_json
from launcher.front.core.request_ids import request_id
from launcher.front.vectors.texts import Input, Reading, TextReader, empty
from launcher.http_config import HttpConfig
from launcher.limits import LEAST_OUTPUT_BUDGET
from shard.backends.base import Rows
from shard.checkpoint.pooled import Pooled
from shard.wire.client import ShardClient

_BYTES_PER_TOKEN = 12
_BYTES_PER_NUMBER = 32  # in arrays and as JSON
_BYTES_PER_LABEL = 24  # of JSON, beside its name and its number
_USUAL_TEXTS = 32  # of a request. There is room for the replies of --max-concurrent-requests such ones
_CHARACTERS_PER_BYTE = 4  # of the payload limit. A query or a prompt comes once, and is read with each text


class Vectors(NamedTuple):
    rows: Rows  # one for each input
    tokens: int


class VectorService(EncodingService):
    failure_type = "backend"

    def __init__(self, config: HttpConfig, client: ShardClient) -> None:
        super().__init__(config, client)
        self.model, self.pooled = ModelNames(config), Pooled.of_folder(config.tokenizer_dir, self.spec)
        templates = ChatTemplates.load(Path(config.tokenizer_dir))
        template = TextTemplate.of(self.pooled, self.spec.model_type, templates, config.model_id)
        sizes = self.limits.max_input_tokens, self.vocab_size, self.spec.outline.embedding.types_read
        self._reader = TextReader(self.tokenizer, self.pooled.files, template, *sizes)
        names = sum(len(to_json(label)) + _BYTES_PER_LABEL for label in self.pooled.labels)
        self._bytes_per_text = self.pooled.width * _BYTES_PER_NUMBER + names
        usual = config.max_concurrent_requests * _USUAL_TEXTS * self._bytes_per_text
        self.output_budget = MemoryBudget(max(LEAST_OUTPUT_BUDGET, usual), beside_largest=True)

    async def vectors(
        self, inputs: Sequence[Input], reading: Reading, document: Document, reply: Reply
    ) -> Vectors:
        arrived_at = time.monotonic()
        characters = self._check(inputs, reading)
        with self.places.hold(document.caller):
            document.caller.reserve_output(len(inputs) * self._bytes_per_text)
            windows = await self.compute(characters, partial(self._reader.windows, inputs, reading))
            tokens, validation = sum(window.shape[1] for window in windows), time.monotonic() - arrived_at
            reply.reserve(tokens * _BYTES_PER_TOKEN)
            rows = np.concatenate(await self.encode(iter(windows), len(windows)))
        seconds = time.monotonic() - arrived_at
        self.metrics.record_request(tokens, validation, seconds)
        logger.info(
            f"Request {request_id.get()}: Read {len(rows)} text(s), {tokens} tokens, in {seconds:.3f} s"
        )
        return Vectors(rows, tokens)

    def _check(self, inputs: Sequence[Input], reading: Reading) -> int:
        """The characters to tokenise."""
        if not inputs or not all(any(each) or (isinstance(each, list) and each) for each in inputs):
            raise empty(reading.key)
        if len(inputs) > (most := self.config.max_client_batch_size):
            raise invalid(
                f"batch size {len(inputs)} > maximum allowed batch size {most}. Send fewer in a request, or "
                "raise --max-client-batch-size"
            )
        if isinstance(inputs[0], list):
            return sum(map(len, inputs))
        texts = (text for each in inputs for text in each if isinstance(text, str))
        characters = sum(map(len, texts)) + len(inputs) * len(self._reader.prompt(reading))
        if characters > (most := _CHARACTERS_PER_BYTE * self.config.payload_limit):
            raise invalid(
                f"a request may have {most} characters, with a query or a prompt counted for each text, and "
                f"this has {characters}: split it over several requests"
            )
        return characters


def json_list(items: Iterable[object]) -> list[str]:
    """Its parts. A number takes thrice as much in Python, so only one item is held in that form."""
    return json_array(map(to_json, items))


def limits_of_vectors(service: VectorService) -> dict[str, object]:
    """In the words of Text Embeddings Inference."""
    pooled = service.pooled
    if pooled.labels:
        described: dict[str, object] = {
            "id2label": {str(number): label for number, label in enumerate(pooled.labels)},
            "label2id": {label: number for number, label in enumerate(pooled.labels)},
        }
        kind = "reranker" if pooled.width == 1 else "classifier"
    else:
        pooling = "+".join(pooled.readout.modes).replace("lasttoken", "last_token")
        kind, described = "embedding", {"pooling": pooling, "dimensions": pooled.dimensions}
    return {
        "model_type": {kind: described},
        "max_input_length": service.limits.max_input_tokens,
        "auto_truncate": False,
        "prompts": list(pooled.files.prompts),
    }
