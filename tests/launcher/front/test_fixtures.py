"""The front's tests meet a shard as users get it."""

from shard.types import Request
from tests.support.backends import AppendingBackend
from tests.support.shards import CHUNKED, make_engine


def test_even_an_idle_shard_cuts_their_prompts_into_chunks(tiny_model):
    engine, _ = make_engine(tiny_model(), AppendingBackend, **CHUNKED)
    step = engine.prefill(0, [Request(1, "1234567890" * 2, 5)])
    assert (step.generations, step.waiting) == ([], (1,))
