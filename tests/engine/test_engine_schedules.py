"""Random calls and device faults on a five-method back end, against each request run alone."""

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

from shard.types import CachedBatch, CapacityError, DeviceError, GrammarType, Request, RequestError, Sampling
from tests.support.backends import FakeBackend
from tests.support.shards import make_engine, run_alone

SLOTS = 4
KINDS = [
    {},
    {"sampling": Sampling(top_p=0.9, seed=1), "top_n_tokens": 2},
    {"sampling": Sampling(top_k=20, repetition_penalty=1.3, frequency_penalty=0.5, seed=2)},
    {"sampling": Sampling(do_sample=True, grammar="[a-f]{2,9}", grammar_type=GrammarType.REGEX)},
    {"stop_sequences": ("e", "a")},
    {"truncate": 2},
    {"has_image": True},
]
requests = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, 9)), min_size=1, max_size=3)


class Router(RuleBasedStateMachine):
    def __init__(self, folder, reference, lookahead):
        super().__init__()
        self.engine, self.backend = make_engine(folder, FakeBackend, lookahead=lookahead)
        self.reference = reference
        self.batches = {}  # id -> request ids
        self.due = {}  # request id -> the generations that it has yet to get
        self.count = 0

    def receive(self, step):
        for generation in step.generations:
            if generation.error:
                assert generation.request_id not in self.due
            else:
                assert generation == self.due[generation.request_id].pop(0)
        if step.batch:
            assert all(self.due[id_] for id_ in step.batch.request_ids)
            self.batches[step.batch.id] = step.batch.request_ids

    @rule(wanted=requests)
    def prefill(self, wanted):
        batch = []
        for fields, length in wanted:
            self.count += 1
            batch.append(Request(self.count, f"prompt {self.count}", length, **fields))
            if not batch[-1].has_image:
                self.due[self.count] = run_alone(self.reference, batch[-1])
        fits = len(batch) <= SLOTS - sum(map(len, self.batches.values()))
        try:
            self.receive(self.engine.prefill(self.count, batch))
            assert fits
        except CapacityError:
            assert not fits
        except RequestError:
            assert [request.has_image for request in batch] == [True]
        except DeviceError as error:
            assert "injected" in str(error)

    @precondition(lambda self: self.batches)
    @rule(data=st.data(), drop=st.sampled_from([0, 0, 0, 1]), times=st.integers(1, 3))
    def decode(self, data, drop, times):
        ids = data.draw(st.lists(st.sampled_from(sorted(self.batches)), min_size=1, unique=True))
        named = [CachedBatch(id_, self.batches.pop(id_)[drop:]) for id_ in ids]
        for _ in range(times):
            try:
                step = self.engine.decode(named)
            except DeviceError:
                for batch in named:
                    self.engine.clear(batch.id)
                return
            assert step.generations or not any(batch.request_ids for batch in named)
            self.receive(step)
            live = {id_ for batch in named for id_ in batch.request_ids if self.due[id_]}
            assert live == set(self.batches.pop(named[0].id, ()))
            if not step.batch:
                return
            named = [step.batch]
        self.batches[step.batch.id] = step.batch.request_ids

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

    @rule(call=st.sampled_from(["prefill", "decode", None]))
    def inject_a_fault(self, call):
        self.engine.device.submit("arming", lambda: setattr(self.backend, "fault", call))

    @invariant()
    def every_slot_is_accounted_for(self):
        held = self.engine.device.submit("counting", lambda: len(self.backend.slots)).result()
        assert held == SLOTS - self.engine.free_slots == sum(map(len, self.batches.values()))

    def teardown(self):
        self.inject_a_fault(None)
        for id_ in list(self.batches):
            while id_ in self.batches:
                try:
                    self.receive(self.engine.decode([CachedBatch(id_, self.batches.pop(id_))]))
                except DeviceError:  # a forward that had already run ahead
                    self.engine.clear(id_)
        assert self.engine.free_slots == SLOTS
        assert (
            len(self.engine.prefill(0, [Request(-slot, "a", 1) for slot in range(SLOTS)]).generations)
            == SLOTS
        )
        self.engine.device.close()


@pytest.mark.slow
@pytest.mark.parametrize("lookahead", [False, True])
def test_no_schedule_leaks_a_slot_or_changes_a_token(tiny_model, lookahead):
    reference, _ = make_engine(tiny_model(), FakeBackend)
    run_state_machine_as_test(
        lambda: Router(tiny_model(), reference, lookahead),
        settings=settings(max_examples=25, stateful_step_count=50),
    )
