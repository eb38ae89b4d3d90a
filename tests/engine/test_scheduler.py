from copy import deepcopy
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from shard.engine.scheduler import schedule_prompts

SHAPES = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.booleans()), max_size=5)


@given(SHAPES, st.integers(0, 30), st.booleans())
def test_prompts_are_continued_in_order_and_within_the_budget(shapes, budget, may_cut):
    sequences = [
        SimpleNamespace(
            slot=slot, computed=done, prompt=list(range(done + left)), is_scored=scored, adapter=0
        )
        for slot, (done, left, scored) in enumerate(shapes)
    ]
    before = deepcopy(sequences)
    spans = schedule_prompts(sequences, budget, may_cut)
    assert sequences == before
    assert sum(len(span.tokens) for span in spans) <= budget
    assert [span.slot for span in spans] == sorted({span.slot for span in spans})
    assert bool(spans) == any(left and (budget if may_cut else left <= budget) for _, left, _ in shapes)
    for slot, start, tokens, wanted, *_ in spans:
        done, left, scored = shapes[slot]
        assert start == done and tokens == list(range(done, done + len(tokens))) != []
        assert len(tokens) == left or (may_cut and slot == spans[-1].slot)
        assert (wanted, len(spans)) == (len(tokens), 1) if scored else wanted == (len(tokens) == left)
