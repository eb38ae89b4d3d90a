"""The scheduler and the start-up check on the native graphs."""

import pytest

from shard.backends.neuron.native.loading import load_native
from shard.checkpoint.spec import ModelSpec
from shard.engine.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import Request, Sampling
from tests.backends.contract import Driver
from tests.support import native
from tests.support.models import EOS
from tests.support.schedules import assert_schedules_change_no_token
from tests.support.shards import finish, make_engine


def test_the_self_check_passes_and_leaves_the_slots_usable(tiny_model):
    backend = native.load(tiny_model("llama"), num_cores=2)
    check_slots(backend, Vocabulary.load(tiny_model("llama")))
    native.exercise(Driver(backend, tiny_model("llama")))


@pytest.mark.slow
def test_no_schedule_changes_a_token_or_loses_a_slot(tiny_model):
    engine = {"backend": "neuron", "neuron_engine": "native", "emulate": True, "prompt_buckets": (4, 12)}
    features = {"lookahead": True, "prefill_chunk_tokens": 17, "speculate": 2}

    def load(config):
        """The reference, which does not speculate, reads whole rows."""
        return load_native(config, ModelSpec.read(tiny_model()), "shortlist" if config.speculate else "plain")

    counted = assert_schedules_change_no_token(tiny_model(), load, 6, **engine, **features)
    assert all(counted[name] for name in ("reused_tokens", "listed_rows", "fetched_rows")), counted


def test_drafts_that_are_accepted_under_penalties_change_no_token(tiny_model):
    """A bias makes each output repeat itself, until the penalties or the end of a ban break the pattern."""
    bias = ((9, 24.0), (10, 19.0), (EOS, 21.0))
    requests = [
        Request(n, "12", 30, Sampling(**fields, logit_bias=bias, seed=n), min_new_tokens=9 + n)
        for n, fields in enumerate(
            [
                {"frequency_penalty": 0.4},
                {"top_p": 0.9, "presence_penalty": 1.0, "frequency_penalty": 0.3},
                {"temperature": 0.8, "repetition_penalty": 1.5},
                {"typical_p": 0.9, "frequency_penalty": 0.2},
            ]
        )
    ]
    outputs = []
    for head, speculate in (("plain", 0), ("shortlist", 3)):
        backend = native.load(tiny_model(), head, **native.FEWEST_GRAPHS)
        engine, _ = make_engine(tiny_model(), lambda _, it=backend: it, speculate=speculate, lookahead=True)
        outputs.append(
            [each.token for one in finish(engine, engine.prefill(0, requests)).values() for each in one]
        )
    plain, listed = outputs
    assert [token.id for token in listed] == [token.id for token in plain]
    assert [token.logprob for token in listed] == pytest.approx([token.logprob for token in plain], abs=1e-4)
    counted = engine.counters
    assert 0 < counted.accepted_tokens < counted.drafted_tokens
    assert counted.listed_rows > counted.fetched_rows > 0
