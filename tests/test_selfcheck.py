from dataclasses import replace

import numpy as np
import pytest

from shard.config import ShardConfig
from shard.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import SetupError
from tests.support.backends import FakeBackend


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
