"""Replicas behind a caller that behaves as TGI's router does."""

import itertools
import random
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import grpc
import numpy as np
import pytest

from shard.server import HEALTH_PROBE_ID
from shard.types import Request, Sampling
from shard.wire import codec
from shard.wire.client import ShardClient, ShardError
from tests.support.backends import AppendingBackend, echoing_logits
from tests.support.replicas import running_replicas
from tests.support.shards import make_engine, run_alone, token_ids

SLOTS = 2
FEATURES = {"prefill_chunk_tokens": 8, "speculate": 3, "lookahead": True}
UNSERVABLE = Request(0, "a", 5, adapter_id="unknown")


class Router:
    """Calls every replica, joins their tokens, and filters out the requests that have ended."""

    def __init__(self, clients):
        self.clients = clients
        self.batches, self.live, self.heard = [], set(), defaultdict(list)
        self._ids = itertools.count()

    def call(self, method, message=None):
        replies, errors = [], []
        for client in self.clients:
            try:
                replies.append(client.call(method, message))
            except ShardError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return replies

    def message(self, method, **fields):
        return self.clients[0].schema[f"{method}Request"](**fields)

    def batch_of(self, method, requests, batch_id=0):
        message = self.message(method, batch={"id": batch_id})
        for request in requests:
            codec.write_request(message.batch.requests.add(), request)
        return message

    def prefill(self, requests):
        message = self.batch_of("Prefill", requests, next(self._ids))
        try:
            replies = self.call("Prefill", message)
        except ShardError:
            self.call("ClearCache", self.message("ClearCache", id=message.batch.id))
            raise
        self.live |= {request.id for request in requests}
        self._take(replies)

    def decode(self):
        batches, self.batches = self.batches, []
        self._take(self.call("Decode", self.message("Decode", batches=batches)))

    def finish(self):
        while self.batches:
            self.decode()

    def _take(self, replies):
        assert all(reply.batch == replies[-1].batch for reply in replies)
        for generation in (each for reply in replies for each in codec.read_step(reply).generations):
            self.heard[generation.request_id].append(generation)
            if generation.generated_text:
                self.live.discard(generation.request_id)
        batch = replies[-1].batch
        if not (kept := [id_ for id_ in batch.request_ids if id_ in self.live]):
            self.call("ClearCache", self.message("ClearCache", id=batch.id))
            return
        if len(kept) < batch.size:
            message = self.message("FilterBatch", batch_id=batch.id, request_ids=kept)
            batch = self.call("FilterBatch", message)[-1].batch
        self.batches.append(batch)


@contextmanager
def routed(model_dir, version="v3", **fields):
    with running_replicas(model_dir, max_batch_size=SLOTS, **fields) as replicas, ExitStack() as stack:
        yield Router([stack.enter_context(ShardClient(r.socket_path, version)) for r in replicas]), replicas
        assert [replica.engine.free_slots for replica in replicas] == [SLOTS] * 3


@pytest.mark.parametrize(("version", "fields"), [("v2", {}), ("v3", FEATURES)])
def test_every_request_gets_the_tokens_that_it_gets_alone(tiny_model, version, fields):
    rng = random.Random(0)
    waiting = [
        Request(
            id_, rng.choice("abc") * 70 + str(id_), rng.randint(1, 12), Sampling(do_sample=id_ % 2, seed=id_)
        )
        for id_ in range(40)
    ]
    alone, _ = make_engine(tiny_model(), AppendingBackend)
    expected = {request.id: token_ids(run_alone(alone, request)) for request in waiting}
    hung_up = set()
    with routed(tiny_model(), version, **fields) as (router, replicas):
        while waiting:
            room = min(rng.randint(0, 4), 3 * SLOTS - sum(batch.size for batch in router.batches))
            if joining := waiting[:room]:
                router.prefill(joining)
                del waiting[:room]
            if router.live and rng.random() < 0.2:
                hung_up.add(rng.choice(sorted(router.live)))
                router.live -= hung_up
            if router.batches:
                router.decode()
        router.finish()
        assert all(replica.engine.stats().reused_tokens for replica in replicas)
    assert hung_up
    for id_, tokens in expected.items():
        heard = token_ids(router.heard[id_])
        assert heard == (tokens[: len(heard)] if id_ in hung_up else tokens)


def test_a_refusal_fails_the_call_only_for_a_request_that_is_alone_in_the_routers_batch(tiny_model):
    with routed(tiny_model()) as (router, _):
        with pytest.raises(ShardError, match="is not served"):
            router.prefill([UNSERVABLE])
        router.prefill([replace(UNSERVABLE, id=1), Request(2, "a", 5), Request(3, "b", 5)])
        router.finish()
    assert [len(router.heard[id_]) for id_ in (1, 2, 3)] == [1, 5, 5]


def test_a_request_that_fails_midway_keeps_its_text_and_harms_no_other_replica(tiny_model):
    def load(config):
        return AppendingBackend(
            config, lambda held: echoing_logits(held) * (np.nan if len(held) == 40 else 1)
        )

    with routed(tiny_model(), load=load) as (router, _):
        router.prefill([Request(1, "7" * 70, 20, truncate=37), Request(2, "b", 9)])
        router.finish()
    *good, last = router.heard[1]
    assert len(good) == 3 and last.generated_text.text == "".join(each.token.text for each in good)
    assert len(router.heard[2]) == 9


def test_the_router_is_told_of_all_the_slots_and_the_probe_takes_none(tiny_model):
    with routed(tiny_model()) as (router, replicas):
        for reply in router.call("ServiceDiscovery"):
            assert list(reply.urls) == [f"unix://{replica.socket_path}" for replica in replicas]
        warmed = router.call("Warmup", router.batch_of("Warmup", [Request(0, "a", 1)]))
        assert {reply.max_supported_total_tokens for reply in warmed} == {3 * SLOTS * 256}
        router.prefill([Request(id_, "a" * 100, 3) for id_ in range(3 * SLOTS)])
        router.call(
            "Prefill", router.batch_of("Prefill", [Request(HEALTH_PROBE_ID, "a", 1)], HEALTH_PROBE_ID)
        )
        with pytest.raises(ShardError, match="--max-batch-size 6") as refusal:
            router.prefill([Request(9, "a", 3)])
        assert refusal.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED
        router.call("ClearCache")


def test_our_own_client_uses_one_replica_as_it_would_any_shard(tiny_model):
    with routed(tiny_model()) as (_, replicas), ShardClient(replicas[1].socket_path) as client:
        assert client.limits().slots == SLOTS
        assert [len(run_alone(client, Request(id_, "a", 4))) for id_ in range(3)] == [4] * 3


def test_a_share_that_was_dropped_as_abandoned_fails_the_routers_next_call(tiny_model, monkeypatch):
    with routed(tiny_model()) as (router, replicas):
        router.prefill([Request(1, "a", 20, ignore_eos_token=True)])
        (owner,) = (each.engine for each in replicas if each.engine.free_slots < SLOTS)
        monkeypatch.setattr("shard.engine.engine.ABANDONED_SECONDS", 0)
        assert owner.prefill(99, [Request(90 + slot, "b", 1) for slot in range(SLOTS)]).batch is None
        with pytest.raises(ShardError, match="holds no batch"):
            router.decode()
