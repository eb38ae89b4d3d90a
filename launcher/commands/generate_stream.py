"""`neuron-shard generate`: stream one request from a shard, over gRPC alone."""

import queue
import sys
import time

from loguru import logger

from launcher.batcher import Batcher
from shard.types import Generation, Request
from shard.wire.client import ShardClient, ShardError


def generate(socket_path: str, request: Request) -> int:
    """Write the text to stdout and a summary to the log. Returns the exit status."""
    events: queue.SimpleQueue[Generation | ShardError] = queue.SimpleQueue()
    with ShardClient(socket_path) as client:
        try:
            limits = client.limits()
        except ShardError as error:
            logger.error("{}. Fix: start one with `neuron-shard serve`, or pass --model-id.", error)
            return 1
        with Batcher(client, limits) as batcher:
            batcher.submit(request, events.put)
            return _stream(events)


def _stream(events: "queue.SimpleQueue[Generation | ShardError]") -> int:
    started = time.monotonic()
    while True:
        event = events.get()
        if isinstance(event, ShardError) or event.error:
            logger.error("{}", event if isinstance(event, ShardError) else event.error)
            return 1
        if not event.token.special:
            sys.stdout.write(event.token.text)
            sys.stdout.flush()
        if ending := event.generated_text:
            print(flush=True)
            seed = "" if ending.seed is None else f", seed {ending.seed}"
            reason, seconds = ending.finish_reason.name.lower(), time.monotonic() - started
            logger.info(
                "{} tokens in {:.2f} s, ended by {}{}", ending.generated_tokens, seconds, reason, seed
            )
            return 0
