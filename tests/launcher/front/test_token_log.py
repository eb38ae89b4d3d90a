from hypothesis import given
from hypothesis import strategies as st

from launcher.front.core.run import TokenLog
from shard.types import FinishReason, GeneratedText, Generation, Token

TOKENS = st.builds(
    Token, st.integers(0, 2**32 - 1), st.floats(width=32, allow_nan=False), st.text(max_size=3), st.booleans()
)
GENERATIONS = st.builds(
    Generation,
    request_id=st.just(0),
    token=TOKENS,
    generated_text=st.none() | st.just(GeneratedText("all", 3, FinishReason.LENGTH, None)),
    top_tokens=st.lists(TOKENS, max_size=2).map(tuple),
    prefill_tokens=st.just(()) | st.tuples(TOKENS),
    error=st.none(),
    refused=st.just(False),
    cached_tokens=st.integers(0, 1),
    prefill_top_tokens=st.just(()),
)


@given(st.lists(GENERATIONS, max_size=4), st.integers(0, 5), st.lists(GENERATIONS, max_size=2))
def test_it_reads_as_a_list_would(first, kept, second):
    log = TokenLog()
    for generation in first:
        log.append(generation)
    log.truncate(kept)
    for generation in second:
        log.append(generation)
    expected = first[:kept] + second
    assert (list(log), log[1:3], log[-1:]) == (expected, expected[1:3], expected[-1:])
