import math
import threading
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.backends import AppendingBackend, endless_logits, hashed_logits
from tests.support.fronts import running_front
from tests.support.models import BOS, END_OF_TURN, EOS, UNK
from tests.support.shards import CHUNKED, running_shard, scripted_shard

ROOMY = {"max_input_tokens": 768, "max_total_tokens": 1536, **CHUNKED}


class GatedBackend(AppendingBackend):
    """Never ends a text by itself. Each forward takes a turn, and none is given once `hold` is called."""

    def __init__(self, config):
        super().__init__(config, self._logits, prompt_logits=False)
        self.poison = None  # a token; a sequence that holds it gets NaN logits
        self.waiting = threading.Event()
        self._turns = math.inf
        self._gate = threading.Condition()

    def hold(self):
        with self._gate:
            self.allow(0)
            self.waiting.clear()

    def allow(self, turns=math.inf):
        with self._gate:
            self._turns = turns
            self._gate.notify()

    def _logits(self, tokens):
        logits = hashed_logits(tokens)
        logits[[UNK, BOS, EOS, END_OF_TURN]] = -30
        return logits * np.nan if self.poison in tokens else logits

    def forward(self, spans):
        with self._gate:
            assert self._gate.wait_for(lambda: self.waiting.set() or self._turns, timeout=60)
            self._turns -= 1
        return super().forward(spans)


@pytest.fixture
def gated_shard(tiny_model):
    """`gated_shard(slots)` is the socket and the back end of a new shard."""
    with ExitStack() as stack:

        def start(slots=4, **fields):
            backends = []

            def load(config):
                backends.append(GatedBackend(config))
                return backends[0]

            socket_path = stack.enter_context(
                running_shard(tiny_model(), load, max_batch_size=slots, **ROOMY | fields)
            )
            stack.callback(backends[0].allow)
            return socket_path, backends[0]

        yield start


@pytest.fixture
def gated_front(tiny_model, gated_shard):
    """`gated_front(slots, **http_config)` is a client of a new front, and the back end behind it."""
    with ExitStack() as stack:

        def start(slots=4, chunk=CHUNKED["prefill_chunk_tokens"], **config):
            socket_path, backend = gated_shard(slots, prefill_chunk_tokens=chunk)
            client = stack.enter_context(running_front(socket_path, tiny_model(), **config))
            stack.callback(backend.allow)
            return client, backend

        yield start


@pytest.fixture
def reusing_front(tiny_model):
    """`reusing_front(shard_config, **http_config)`: as `gated_front`, with no gate."""
    with ExitStack() as stack:

        def start(shard=None, **config):
            backends, fields = [], {**ROOMY, **(shard or {})}

            def load(config):
                adapters = tuple(name for name, _ in config.lora_adapters)
                backends.append(AppendingBackend(config, endless_logits, adapters))
                return backends[0]

            socket_path = stack.enter_context(running_shard(tiny_model(), load, **fields))
            return stack.enter_context(running_front(socket_path, tiny_model(), **config)), backends[0]

        yield start


@pytest.fixture
def scripted_front(tiny_model):
    """`scripted_front(script, **http_config)` is a client of a new front, whose model follows the script."""
    with ExitStack() as stack:

        def start(script, **config):
            shard = scripted_shard(tiny_model(), script, **ROOMY)
            return stack.enter_context(running_front(stack.enter_context(shard), tiny_model(), **config))

        yield start
