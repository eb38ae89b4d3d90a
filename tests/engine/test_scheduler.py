from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from shard.engine.scheduler import schedule_prompts

SHAPES = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.booleans()), max_size=5)


class Prompt(NamedTuple):
    """It cannot be changed."""

    slot: int
    computed: int
    prompt: tuple
    is_scored: bool
    adapter: int = 0
    awaited: object = None


@given(SHAPES, st.integers(0, 30), st.booleans())
def test_prompts_are_continued_in_order_and_within_the_budget(shapes, budget, may_cut):
    sequences = [
        Prompt(slot, done, tuple(range(done + left)), scored)
        for slot, (done, left, scored) in enumerate(shapes)
    ]
    work = schedule_prompts(sequences, budget, may_cut)
    spans = list(work.values())

    assert all(sequence.slot == span.slot for sequence, span in work.items())
    assert sum(len(span.tokens) for span in spans) <= budget
    assert [span.slot for span in spans] == sorted({span.slot for span in spans})
    assert bool(spans) == any(left and (budget if may_cut else left <= budget) for _, left, _ in shapes)
    for slot, start, tokens, wanted, *_ in spans:
        done, left, scored = shapes[slot]
        assert start == done and tokens == tuple(range(done, done + len(tokens))) != ()
        assert len(tokens) == left or (may_cut and slot == spans[-1].slot)
        assert wanted == (len(tokens) == left) and (len(spans) == 1 or not scored)


def test_a_prompt_that_awaits_a_prefix_is_passed_over():
    waiting, ready = Prompt(0, 0, (1, 2), False, awaited=object()), Prompt(1, 0, (1, 2), False)
    assert list(schedule_prompts([waiting, ready], 2, may_cut=True)) == [ready]
