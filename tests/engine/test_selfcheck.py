from dataclasses import replace

import numpy as np
import pytest

from shard.backends.guard import check_spans
from shard.config import ShardConfig
from shard.engine.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import SetupError
from tests.support import native
from tests.support.backends import FakeBackend, hashed_logits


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
    """Keeps old tokens in its slots until they are overwritten, as a device does, and may have one fault."""

    def __init__(self, fault=None, **shape):
        config = ShardConfig("", **shape)
        self.capabilities = replace(FakeBackend(config).capabilities, appends=True, max_drafts=2)
        self.cache = [[0] * config.max_total_tokens for _ in range(config.max_batch_size)]
        self.fault, self.used = fault, set()

    def forward(self, spans):
        check_spans(spans, self.capabilities)
        rows = []
        for slot, start, tokens, wanted, is_step, *_ in spans:
            appends = start and not is_step
            seen = self.cache[slot][:start] + list(tokens)
            if not (appends and self.fault == "append writes nothing"):
                self.cache[slot][: len(seen)] = seen
            if appends and self.fault == "append forgets":
                seen = list(tokens)
            rows += [hashed_logits(seen[: len(seen) - back]) for back in reversed(range(wanted))]
            if wanted > 1 and self.fault == "drafts give NaN":
                rows[-1] *= np.nan
            self.used.add(slot)
        return rows

    def copy(self, source, target, length):
        length = {"copy does nothing": 0, "copy is short": length - 1}.get(self.fault, length)
        self.cache[target][:length] = self.cache[source][:length]

    def release(self, slot):
        self.used.discard(slot)


@pytest.mark.parametrize(
    "shape", [{}, {"max_batch_size": 1}, {"max_input_tokens": 1, "max_total_tokens": 2}], ids=str
)
def test_a_sound_back_end_that_appends_passes_and_ends_up_free(tiny_model, shape):
    backend = Continuing(**shape)
    check_slots(backend, Vocabulary.load(tiny_model()))
    assert not backend.used


@pytest.mark.parametrize(
    ("fault", "way"),
    [
        ("copy does nothing", "a copy between slots"),
        ("copy is short", "a copy between slots"),
        ("append forgets", "a prompt in two pieces"),
        ("append writes nothing", "a step after a prompt in two pieces"),
        ("drafts give NaN", "a step with a drafted token"),
    ],
)
def test_a_faulty_way_to_continue_a_slot_is_named(tiny_model, fault, way):
    with pytest.raises(SetupError, match=f"found that {way} and a plain"):
        check_slots(Continuing(fault), Vocabulary.load(tiny_model()))


def test_the_native_engine_passes_in_bfloat16_until_its_copy_is_broken(tiny_model, monkeypatch):
    backend = native.load(tiny_model(), dtype="bfloat16", **native.FEWEST_GRAPHS)
    check_slots(backend, Vocabulary.load(tiny_model()))
    monkeypatch.setattr(backend.calls, "copy", lambda source, target, length: None)
    with pytest.raises(SetupError, match="a copy between slots"):
        check_slots(backend, Vocabulary.load(tiny_model()))
