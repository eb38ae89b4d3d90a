"""The scheduler and the start-up check on the native graphs."""

import pytest

from shard.backends.load import load_backend
from shard.selfcheck import check_slots
from shard.text import Vocabulary
from tests.backends.contract import Driver
from tests.support import native
from tests.support.schedules import assert_schedules_change_no_token


def test_the_self_check_passes_and_leaves_the_slots_usable(tiny_model):
    backend = native.load(tiny_model("llama"), num_cores=2)
    check_slots(backend, Vocabulary.load(tiny_model("llama")))
    native.exercise(Driver(backend, tiny_model("llama")))


@pytest.mark.slow
def test_no_schedule_changes_a_token_or_loses_a_slot(tiny_model):
    engine = {"backend": "neuron", "neuron_engine": "native", "emulate": True, "prompt_buckets": (4, 12)}
    features = {"lookahead": True, "prefill_chunk_tokens": 17, "speculate": 2}
    counted = assert_schedules_change_no_token(tiny_model(), load_backend, 4, **engine, **features)
    assert counted["reused_tokens"] > 0
