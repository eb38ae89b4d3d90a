from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from shard.backends.guard import check_forward
from shard.config import ShardConfig
from shard.engine.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import SetupError
from tests.support import native
from tests.support.backends import AppendingBackend, FakeBackend, hashed_logits


def check(folder, stage="decode", damage=lambda row: row, dtype="float32", **shape):
    backend = FakeBackend(ShardConfig("", **shape))
    backend.capabilities = replace(backend.capabilities, dtype=dtype)
    sound = getattr(backend, stage)

    def damaged(spans):
        logits = sound(spans)
        logits[1] = damage(logits[1])
        return logits

    setattr(backend, stage, damaged)
    check_slots(backend, Vocabulary.load(folder))
    return backend


def test_sound_slots_pass_and_end_up_free(tiny_model):
    assert check(tiny_model()).slots == {}
    assert check(tiny_model(), max_input_tokens=1, max_total_tokens=2).slots == {}


@pytest.mark.parametrize("stage", ["prefill", "decode"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_slot_that_writes_junk_is_named(tiny_model, stage, dtype):
    with pytest.raises(SetupError, match=rf"slots \[1\] disagree after a {stage}"):
        check(tiny_model(), stage, lambda row: row[::-1], dtype)


def test_rounding_is_judged_by_the_dtype(tiny_model):
    check(tiny_model(), damage=lambda row: row * 1.01, dtype="bfloat16")
    with pytest.raises(SetupError, match="disagree"):
        check(tiny_model(), damage=lambda row: row * 1.01)


def test_float16_overflow_points_to_bfloat16(tiny_model):
    with pytest.raises(SetupError, match=r"non-finite logits in slots \[1\].*--dtype bfloat16"):
        check(tiny_model(), damage=lambda row: row * np.inf, dtype="float16")


class Continuing:
    """Keeps old tokens in its blocks until they are overwritten, as a device does, and may have one fault."""

    def __init__(self, fault=None, **shape):
        config = ShardConfig("", **shape)
        self.capabilities = AppendingBackend(config).capabilities
        self.cells, self.fault, self.used = defaultdict(int), fault, set()

    def forward(self, spans):
        check_forward(spans, self.capabilities)
        rows, size, read = [], self.capabilities.pool.block_size, set()
        for slot, start, tokens, wanted, is_step, _, (table,), *_ in spans:
            cells = [(table[at // size], at % size) for at in range(start + len(tokens))]
            seen, appends = [*map(self.cells.__getitem__, cells[:start]), *tokens], start and not is_step
            if not (appends and self.fault == "append writes nothing"):
                self.cells.update(zip(cells, seen, strict=True))
            forgets = {
                "append forgets": appends,
                "a rider forgets": appends and spans[0].is_step,
                "a second reader forgets": table[0] in read,
            }
            seen = list(tokens) if forgets.get(self.fault) else seen
            rows += [hashed_logits(seen[: len(seen) - back]) for back in reversed(range(wanted))]
            if wanted > 1 and self.fault == "drafts give NaN":
                rows[-1] *= np.nan
            read.add(table[0])
            self.used.add(slot)
        return rows

    def release(self, slot):
        self.used.discard(slot)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"max_batch_size": 1},
        {"max_input_tokens": 1, "max_total_tokens": 2},
        *(
            {"max_batch_size": 50, "max_input_tokens": 9, "max_total_tokens": n, "max_batch_total_tokens": n}
            for n in (10, 24)
        ),
    ],
    ids=str,
)
def test_a_sound_back_end_that_appends_passes_and_ends_up_free(tiny_model, shape):
    backend = Continuing(**shape)
    check_slots(backend, Vocabulary.load(tiny_model()))
    assert not backend.used


@pytest.mark.parametrize(
    ("fault", "way"),
    [
        ("a second reader forgets", "a shared block"),
        ("a rider forgets", "a step beside a piece of a prompt"),
        ("append forgets", "a prompt in two pieces"),
        ("append writes nothing", "a step after a prompt in two pieces"),
        ("drafts give NaN", "a step with a drafted token"),
    ],
)
def test_a_faulty_way_to_continue_a_slot_is_named(tiny_model, fault, way):
    with pytest.raises(SetupError, match=f"found that {way} and a plain"):
        check_slots(Continuing(fault), Vocabulary.load(tiny_model()))


def test_the_native_engine_passes_in_bfloat16_until_a_second_reader_loses_a_block(tiny_model, monkeypatch):
    backend = native.load(tiny_model(), dtype="bfloat16", **native.FEWEST_GRAPHS)
    check_slots(backend, Vocabulary.load(tiny_model()))
    run = backend.calls.device.run

    def faulty(shape, feeds, **options):
        if shape.kind == "trunk" and len(feeds["spans"]) == 2:
            feeds["shared_ends0"][2:] = 0
        return run(shape, feeds, **options)

    monkeypatch.setattr(backend.calls.device, "run", faulty)
    with pytest.raises(SetupError, match="a shared block"):
        check_slots(backend, Vocabulary.load(tiny_model()))
