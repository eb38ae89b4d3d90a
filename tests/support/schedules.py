"""A router that makes random calls, and holds each request to the tokens that it gets alone."""

from collections import Counter
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shard.engine import step as stepping
from shard.engine.engine import Engine
from shard.engine.scheduler import Features
from shard.types import CachedBatch, CapacityError, GrammarType, Request, RequestError, Sampling
from tests.support.models import EOS
from tests.support.shards import make_engine, run_alone

_KINDS = [
    {},
    {"prefill_logprobs": True},
    {"sampling": Sampling(top_p=0.9, seed=1), "top_n_tokens": 2},
    {"sampling": Sampling(top_k=20, repetition_penalty=1.3, frequency_penalty=0.5, seed=2)},
    {"sampling": Sampling(do_sample=True, grammar="[1-4]{2,9}", grammar_type=GrammarType.REGEX)},
    {"sampling": Sampling(temperature=0.7, seed=3)},
    {"sampling": Sampling(presence_penalty=0.4, logit_bias=((9, 25.0), (EOS, 27.0))), "min_new_tokens": 1},
    # The bias makes the output repeat itself, so that drafts are accepted under penalties.
    {"sampling": Sampling(min_p=0.1, frequency_penalty=0.3, logit_bias=((9, 20.0), (10, 18.0)), seed=4)},
    {"stop_sequences": ("e", "34")},
    {"truncate": 2},
    {"has_image": True},
]
# A digit is a token. Prompts made of few parts share prefixes of many lengths, and repeat themselves.
_PARTS = st.lists(
    st.sampled_from(["123412341234123412", "56756756756756756756", "89"]), min_size=1, max_size=4
)
_REQUESTS = st.lists(
    st.tuples(_PARTS, st.sampled_from(range(len(_KINDS))), st.sampled_from([1, 2, 5, 9, 16])),
    min_size=1,
    max_size=3,
)


def _assert_alike(generation, expected, tolerance):
    assert generation.generated_text == expected.generated_text
    ours, theirs = ((e.token, *e.top_tokens, *e.prefill_tokens) for e in (generation, expected))
    assert [token._replace(logprob=0) for token in ours] == [token._replace(logprob=0) for token in theirs]
    logprobs = pytest.approx([token.logprob for token in theirs], abs=tolerance, nan_ok=True)
    assert [token.logprob for token in ours] == logprobs


def assert_books_balance(cache):
    """Each block and state is in exactly one place, and is counted once for each table that names it."""
    nodes = [cache._prefixes.root]
    for node in nodes:
        assert node.children or all(node.blocks)
        nodes += node.children
    for number, group in enumerate(cache.groups):
        tables = (each.tables[number] for each in cache.running if cache.is_resident(each))
        assert group.holders == Counter(block for table in tables for block in table if block)
        idle = [*group._spent, *group._useful]
        assert sorted([*group.holders, *idle, *group._free]) == list(range(1, group._ever_used + 1))
        indexed = {node.blocks[number]: node for node in nodes[1:] if node.blocks[number]}
        assert indexed == cache._prefixes._nodes[number]
        assert set(idle) == indexed.keys() - group.holders.keys()
    states, progress = cache.states, [lease.progress for lease in cache._leases.values() if lease]
    assert states.holders == Counter(
        state for each in progress for state in (each.state, each.target) if state
    )
    idle = [*states._spent, *states._useful]
    assert sorted([*states.holders, *idle, *states._free]) == list(range(1, states._ever_used + 1))
    assert cache._prefixes._saved == {node.state: node for node in nodes if node.state}
    assert set(idle) == cache._prefixes._saved.keys() - states.holders.keys()
    assert cache.waiting == sum(not cache.is_resident(each) for each in cache.running)


class _Router(RuleBasedStateMachine):
    def __init__(self, engine, alone, tolerance):
        super().__init__()
        self.engine, self.alone, self.tolerance = engine, alone, tolerance
        self.slots = engine.limits.slots
        self.batches = {}  # id -> request ids
        self.due = {}  # request id -> the generations that it has yet to get
        self.count = 0

    def receive(self, step, named):
        for generation in step.generations:
            if generation.error:
                assert not self.due[generation.request_id]
            else:
                _assert_alike(generation, self.due[generation.request_id].pop(0), self.tolerance)
        live = tuple(id_ for id_ in named if self.due[id_])
        assert (step.batch.request_ids if step.batch else ()) == live
        assert set(step.waiting) == set(live) - {generation.request_id for generation in step.generations}
        if live:
            self.batches[step.batch.id] = live

    @rule(wanted=_REQUESTS)
    def prefill(self, wanted):
        batch = []
        for parts, kind, length in wanted:
            self.count += 1
            batch.append(Request(self.count, "".join(parts), length, **_KINDS[kind]))
            self.due[self.count] = [] if batch[-1].has_image else self.alone(batch[-1], kind)
        fits = len(batch) <= self.slots - sum(map(len, self.batches.values()))
        try:
            self.receive(self.engine.prefill(self.count, batch), [request.id for request in batch])
            assert fits
        except CapacityError:
            assert not fits
        except RequestError:
            assert [request.has_image for request in batch] == [True]

    @precondition(lambda self: self.batches)
    @rule(data=st.data(), drop=st.sampled_from([0, 0, 0, 1]), times=st.integers(1, 4))
    def decode(self, data, drop, times):
        ids = data.draw(st.lists(st.sampled_from(sorted(self.batches)), min_size=1, unique=True))
        self._decode([CachedBatch(id_, self.batches.pop(id_)[drop:]) for id_ in ids], times)

    def _decode(self, named, times):
        for _ in range(times):
            step = self.engine.decode(named)
            self.batches.pop(named[0].id, None)
            self.receive(step, [id_ for batch in named for id_ in batch.request_ids])
            if not step.batch:
                return
            named = [step.batch]

    @precondition(lambda self: self.batches)
    @rule(data=st.data())
    def filter(self, data):
        id_ = data.draw(st.sampled_from(sorted(self.batches)))
        kept = tuple(request for request in self.batches.pop(id_) if data.draw(st.booleans()))
        assert self.engine.filter(id_, kept).request_ids == kept
        if kept:
            self.batches[id_] = kept

    @rule(data=st.data())
    def clear(self, data):
        id_ = data.draw(st.sampled_from([*sorted(self.batches), 10**6]))
        self.engine.clear(id_)
        self.batches.pop(id_, None)

    @invariant()
    def every_slot_and_block_is_accounted_for(self):
        assert self.slots - self.engine.free_slots == sum(map(len, self.batches.values()))
        assert_books_balance(self.engine.cache)

    def teardown(self):
        for id_ in list(self.batches):
            self._decode([CachedBatch(id_, self.batches.pop(id_))], 200)
        assert not self.batches, "a request makes no progress"
        assert not self.engine.cache.tokens_in_use
        run = self.engine.prefill(0, [Request(-slot, "a", 1) for slot in range(self.slots)])
        assert len(run.generations) == self.slots
        self.engine.device.check()


def assert_schedules_change_no_token(model_dir, load, examples, tolerance=1e-3, slots=4, crowd=0, **fields):
    """Runs the back end that `load` makes under the ShardConfig `fields`. Returns the summed counters.

    Each schedule begins with a `crowd` of requests that have run for a while, two with the same prompt.
    """
    featured, backend = make_engine(model_dir, load, max_batch_size=slots, **fields)
    device, admission, engines, answers = featured.device, featured._admission, [], {}
    # Answers are worked out in mid-run, so the reference needs slots of its own.
    plain = {**fields, "prefix_caching": False, "prefill_chunk_tokens": 0, "speculate": 0, "lookahead": False}
    reference, _ = make_engine(model_dir, load, max_batch_size=1, **plain)
    assert reference.features == Features()

    def alone(request, kind):
        key = request.inputs, request.max_new_tokens, kind
        if key not in answers:
            answers[key] = run_alone(reference, request)
        return list(answers[key])

    def router():
        engines.append(Engine(backend, device, admission, fields.get("lookahead", False), featured.features))
        machine = _Router(engines[-1], alone, tolerance)
        if crowd:
            machine.prefill([([str(max(number, 1)) * 12], 0, 40) for number in range(crowd)])
            machine._decode([CachedBatch(*machine.batches.popitem())], 25)
        return machine

    with mock.patch.object(stepping, "STALLED_SECONDS", 0):  # it decodes only some of the batches
        run_state_machine_as_test(router, settings=settings(max_examples=examples, stateful_step_count=30))
    of_cache = ("reused_tokens", "preemptions")
    counts = [
        vars(each.counters) | {name: getattr(each.cache, name) for name in of_cache} for each in engines
    ]
    return {name: sum(each[name] for each in counts) for name in counts[0]}
