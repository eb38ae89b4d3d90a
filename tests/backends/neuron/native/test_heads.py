"""The shortlist head against the plain one, and warm-up's choice between them."""

import random
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import plan_shapes
from shard.backends.shortlists import Ask, Shortlists
from shard.sampling.penalties import Penalties
from tests.support import native
from tests.support.backends import shortlists_of

VOCAB_SIZE = 700


@pytest.fixture(scope="module")
def backend(tiny_model):
    return native.load(tiny_model("llama", vocab_size=VOCAB_SIZE), num_cores=2, **native.FEWEST_GRAPHS)


def penalties(seed):
    rng = random.Random(seed)
    prompt = rng.sample(range(VOCAB_SIZE), rng.choice([3, 600]))
    return Penalties(rng.choice([0.7, 1.4]), 0.3, prompt, 64, 0.5, [(699, 4.0)], [0, 512], 3)


def check_step(backend, spans, asks, expected_asks):
    """`expected_asks` has one for each row."""
    *spans, prompt = BySlot(backend).placed([*spans, ForwardSpan(3, 0, [1, 2])])
    lists = backend.step(spans, asks)
    rows = backend.forward(spans)
    backend.forward([prompt])  # a prompt leaves a step's logits intact
    np.testing.assert_array_equal(lists.fetch(range(len(rows))), rows)
    expected = shortlists_of(rows, expected_asks)
    valid = [at for at, ask in enumerate(expected_asks) if ask]
    np.testing.assert_array_equal(lists.values[valid], expected.values[valid])
    np.testing.assert_allclose(lists.masses, expected.masses, rtol=1e-5, atol=1e-30)
    for at in valid:
        sure = lists.values[at] > lists.values[at, -1]
        ours, theirs = (
            set(zip(each.ids[at, sure], each.values[at, sure], strict=True)) for each in (lists, expected)
        )
        assert ours == theirs


def walk(backend, steps):
    """Slots change hands, skip steps, and accept some of their drafts."""
    rng, owners = random.Random(0), {}
    for step in range(steps):
        spans, asks, expected_asks = [], [], []
        for slot in rng.sample(range(3), rng.randint(2, 3)):
            if slot not in owners or rng.random() < 0.1:
                owners[slot] = step, penalties(step) if rng.random() < 0.8 else None, []
            seed, owner, output = owners[slot]
            drafts = [rng.choice([1, 2, rng.randrange(1, 512)]) for _ in range(rng.randint(0, 3))]
            spans.append(ForwardSpan(slot, 0, [step, *drafts], 1 + len(drafts), True))
            asks.append(None if asks and all(asks) and rng.random() < 0.1 else Ask(1 / (slot + 0.5), owner))
            for count in range(len(drafts) + 1):
                twin = owner and penalties(seed)
                for token in output + drafts[:count] if twin else ():
                    twin.record(token)
                expected_asks.append(asks[-1] and asks[-1]._replace(adjustments=twin))
        check_step(backend, spans, asks, expected_asks)
        for slot, _, (_, *drafts), *_ in spans:
            _, owner, output = owners[slot]
            for token in [*drafts[: rng.randint(0, 3)], rng.randrange(1, 512)] if owner else ():
                owner.record(token)
                output.append(token)


@pytest.mark.slow
def test_shortlists_follow_the_hosts_penalties(backend):
    walk(backend, 40)


@pytest.mark.parametrize(("cores", "dtype"), [(1, "bfloat16"), (4, "float16")])
def test_so_do_they_in_16_bits_and_with_a_core_that_has_only_padding(tiny_model, cores, dtype):
    folder = tiny_model("llama", vocab_size=VOCAB_SIZE)
    walk(native.load(folder, num_cores=cores, dtype=dtype, **native.FEWEST_GRAPHS), 4)


def test_pieces_that_ride_with_a_step_get_the_shortlist_of_their_last_token(backend):
    spans = [ForwardSpan(1, 0, [5], 1, True), ForwardSpan(0, 0, range(9), 0), ForwardSpan(2, 0, range(40))]
    asks = [Ask(1, penalties(seed)) for seed in range(3)]
    check_step(backend, spans, asks, [Ask(1, penalties(seed)) for seed in (0, 2)])


def test_a_draft_that_lifts_too_many_bans_leaves_its_row_to_be_fetched(backend):
    banning = Penalties(1, 0, [], 9, banned=range(50), banned_for=2)
    lists = backend.step(
        BySlot(backend).placed([ForwardSpan(0, 0, [60, 61, 62], 3, True)]), [Ask(1, banning)]
    )
    assert np.isnan(lists.masses[:, 0]).tolist() == [False, False, True]


def test_rows_cannot_be_fetched_after_the_next_step(backend):
    first, _ = (backend.step(native.firsts(backend, token), [Ask(1)]) for token in (1, 2))
    with pytest.raises(ValueError, match="overwritten"):
        first.fetch([0])


@pytest.mark.parametrize("ask", [None, Ask(1, needed=64)])
def test_a_step_whose_rows_would_be_fetched_takes_the_plain_head(backend, ask):
    assert isinstance(backend.step(native.firsts(backend, 1), [ask]), np.ndarray)


@pytest.mark.parametrize(
    ("slow", "broken_rows", "head", "lists"),
    [
        ("head", None, None, True),
        ("shortlist", None, None, False),
        ("head", 1, None, False),
        ("head", 8, None, False),
        ("head", None, "plain", False),
        ("shortlist", None, "shortlist", True),
    ],
)
def test_warmup_takes_the_quicker_head_if_it_is_right(backend, monkeypatch, slow, broken_rows, head, lists):
    clock, run = [0], Device.run

    def timed(self, shape, *arguments, **keywords):
        clock[0] += 1 + (shape.kind == slow)
        outputs = run(self, shape, *arguments, **keywords)
        return [output + (shape[:2] == ("shortlist", broken_rows)) for output in outputs]

    monkeypatch.setattr(Device, "run", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    on_device = NativeBackend(backend.calls, replace(backend.capabilities, device="neuron"), head)
    on_device.warmup()
    assert native.lists(on_device) == lists


def on_output(fault):
    return lambda run, feeds: [fault(output.clone()) for output in run(feeds)]


def on_feed(name, fault):
    return lambda run, feeds: run({**feeds, name: fault(np.asarray(feeds[name]))})


def crashing(run, feeds):
    raise RuntimeError("status=1006")


FAULTS = {
    "every row gets the first's list": on_output(lambda lists: lists[:1].expand_as(lists).contiguous()),
    "ids lose their high bits": on_output(lambda lists: lists.where(lists < 1 << 16, lists - (1 << 16))),
    "a ban is lost": on_feed("edited_deductions", lambda taken: np.where(taken > 1e6, 0, taken)),
    "a penalty is lost": on_feed("edited_factors", np.ones_like),
    "the sums are a little wrong": on_feed("scales", lambda scales: scales * 1.02),
    "it gives NaN": on_output(lambda lists: lists * np.nan),
    "it fails": crashing,
}


@pytest.fixture(scope="module")
def wide(tiny_model):
    folder = tiny_model("llama", vocab_size=70_000)
    return native.load(folder, max_batch_size=2, speculate=0, dtype="bfloat16", **native.FEWEST_GRAPHS)


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_shortlist_that_is_wrong_only_at_batch_2_is_never_used(wide, monkeypatch, logs, fault):
    run = Device.run

    def faulty(device, shape, feeds, **options):
        sound = partial(run, device, shape, **options)
        return FAULTS[fault](sound, feeds) if fault and shape[:2] == ("shortlist", 2) else sound(feeds)

    monkeypatch.setattr(Device, "run", faulty)
    fresh = NativeBackend(wide.calls, wide.capabilities)
    fresh.warmup()

    for rows in (1, 2):
        given = fresh.step(native.firsts(fresh, *range(rows)), [Ask(1)] * rows)
        assert isinstance(given, Shortlists) == (fault is None)
    assert any("plain head serves, since the shortlist head for 2 row" in line for line in logs) == bool(
        fault
    )


@pytest.mark.parametrize(
    "ask",
    [
        Ask(1e-9),
        Ask(1e30),
        Ask(1, Penalties(1e25, 0, range(3), 9)),
        Ask(1, Penalties(1e-25, 0, range(300), 9)),
        Ask(1, Penalties(1, 0, [], 9, bias=[(5, 1e30)])),
        Ask(1, Penalties(1, 0, [], 9, banned=range(VOCAB_SIZE), banned_for=2)),
    ],
)
def test_what_a_finite_device_cannot_rank_is_left_to_the_host_and_spoils_no_neighbour(backend, ask):
    spans = native.firsts(backend, 9, 9)
    for _ in range(2):  # the second finds the edits in the tables
        lists = backend.step(spans, [ask, Ask(1)])
        assert np.isnan(lists.masses).any(1).tolist() == [True, False]
        np.testing.assert_array_equal(lists[0], lists[1])


def test_a_ban_that_is_listed_reads_as_minus_infinity(backend):
    banning = Penalties(1, 0, [], 9, banned=range(3, VOCAB_SIZE), banned_for=2)
    lists = backend.step(native.firsts(backend, 9), [Ask(1, banning)])
    assert sorted(lists.ids[0, :3]) == [0, 1, 2] and np.isneginf(lists.values[0, 3:]).all()


@pytest.mark.parametrize(
    ("slots", "drafts", "sizes"), [(64, 2, [1, 8, 64, 192]), (64, 3, [1, 8, 64]), (220, 0, [])]
)
def test_no_shortlist_has_more_cells_than_float32_counts(tiny_model, slots, drafts, sizes):
    config, spec = native.settings(tiny_model(), num_cores=2, max_batch_size=slots, speculate=drafts)
    shapes = plan_shapes(Layout(replace(spec.architecture, vocab_size=151_936), config))
    assert [shape.rows for shape in shapes if shape.kind == "shortlist"] == sizes
    assert any(shape.kind == "edit" for shape in shapes) == bool(sizes)
