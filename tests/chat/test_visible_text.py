from hypothesis import given
from hypothesis import strategies as st

from launcher.chat.answers import VisibleText
from shard.types import FinishReason, GeneratedText, Generation, Token


def shown(pieces, stops):
    """What is shown after each token. A piece in angle brackets is a special token."""
    text = VisibleText(stops)
    ending = GeneratedText("", len(pieces), FinishReason.LENGTH, None)
    tokens = [Token(0, 0.0, piece, special=piece.startswith("<")) for piece in pieces]
    return [
        text.add(Generation(0, each, ending if n == len(tokens) else None))
        for n, each in enumerate(tokens, 1)
    ]


def test_only_what_might_begin_a_stop_string_is_held_back():
    assert shown(["The E", "N", "T", " EN", "D. More"], ["END"]) == ["The ", "", "ENT", " ", ""]


def test_the_last_token_releases_what_was_held():
    assert shown(["an E", "N", "</s>"], ["END"]) == ["an ", "", "EN"]


def test_special_tokens_are_never_shown():
    assert shown(["a", "<|eot|>", "b"], []) == ["a", "", "b"]


@given(
    st.lists(st.text("ab\n", max_size=3), min_size=1, max_size=8),
    st.lists(st.text("ab\n", min_size=1, max_size=4), max_size=3),
)
def test_the_pieces_add_up_to_the_text_before_the_stop_string(pieces, stops):
    expected = ""
    for piece in pieces:
        expected += piece
        if places := [expected.index(stop) for stop in stops if stop in expected]:
            expected = expected[: min(places)]
            break
    assert "".join(shown(pieces, stops)) == expected
