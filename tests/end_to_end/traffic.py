"""Mixed requests, and crowds of clients that send them."""

import random
from concurrent.futures import ThreadPoolExecutor

import grpc

from launcher.bench.workload import WORDS
from shard.types import Request
from shard.wire.client import ShardClient, ShardError
from tests.support.routers import stream_tokens
from tests.support.shards import wait_until

SHAPE_FLAGS = "--max-batch-size", 4, "--max-input-tokens", 96, "--max-total-tokens", 256, "--dtype", "float32"
OPENINGS = "1234 1234 1234 1234 1234 1", "98765 98765 98765 98765 "
_MANNERS = [
    {},
    {"do_sample": True},
    {"temperature": 0.8, "top_p": 0.9},
    {"top_k": 20, "repetition_penalty": 1.3},
    {"typical_p": 0.7, "frequency_penalty": 0.5},
    {"watermark": True, "top_n_tokens": 3},
    {"truncate": 5, "stop": ["th"]},
]


def mixed_body(number, max_new_tokens):
    rng = random.Random(number)
    parameters = {**_MANNERS[number % len(_MANNERS)], "seed": number, "max_new_tokens": max_new_tokens}
    return {"inputs": " ".join(rng.choices(WORDS, k=rng.randint(1, 12))), "parameters": parameters}


def stream_ids(client, body, hang_up_after=None):
    return [token["id"] for token in stream_tokens(client, body, hang_up_after)]


def crowd_plan(count=16, openings=("",)):
    """(body, tokens after which to hang up). Those who hang up ask for far more than they read."""
    plan = [
        (mixed_body(n, 150), 1 + n % 5) if n % 3 == 1 else (mixed_body(n, 4 + 2 * n), None)
        for n in range(count)
    ]
    for n, (body, _) in enumerate(plan):
        body["inputs"] = openings[n % len(openings)] + body["inputs"]
    return plan


def run_crowd(client, plan):
    """Sends the whole plan at once. Returns each client's ids, and /health's statuses meanwhile."""
    with ThreadPoolExecutor(len(plan)) as pool:
        answers = [pool.submit(stream_ids, client, *entry) for entry in plan]
        statuses = [client.get("/health").status_code]
        wait_until(
            lambda: statuses.append(client.get("/health").status_code) or all(a.done() for a in answers), 240
        )
    return [answer.result() for answer in answers], statuses


def assert_every_slot_comes_free(socket_path):
    with ShardClient(socket_path) as shard:
        one_each = [Request(2**50 + slot, "a", 1) for slot in range(shard.limits().slots)]

        def all_fit():
            try:
                return shard.prefill(2**50, one_each)
            except ShardError as error:
                assert error.code is grpc.StatusCode.RESOURCE_EXHAUSTED
                return False

        wait_until(all_fit)
        shard.clear(2**50)
