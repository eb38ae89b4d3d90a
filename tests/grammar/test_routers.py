"""The regular expressions that TGI's routers make of schemas with a `pattern`."""

import json

import jsonschema
import pytest

from tests.grammar.walks import admitted, judged


def as_the_router_has(pattern):
    inner = pattern[1:-1] if pattern.startswith("^") and pattern.endswith("$") else pattern
    return f'("{inner}")'


FRAMES = {
    "required": (r'\{[ ]?"a"[ ]?:[ ]?VALUE[ ]?\}', lambda text: {"a": text}),
    "optional": (r'\{([ ]?"a"[ ]?:[ ]?(VALUE|null))?[ ]?\}', lambda text: {"a": text}),
    "items": (r"\[[ ]?((VALUE)(,[ ]?(VALUE)){0,})?[ ]?\]", lambda text: [text, text]),
}


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        ("^abc", ["abc"], ["xabc"]),
        (r'[^"]+\.txt$', ["a.txt"], ["a.txtx"]),
        (r"\Aa\Z", ["a"], ["aa"]),
        ("^a|b", ["a", "b"], ["c"]),
        ("^$|^a+$", ["", "aa"], ["b"]),
        ("(^a$)|(^b$)", ["a", "b"], ["ab"]),
        ("^(a(,|$))+$", ["a,a"], ["aa"]),
        ("(?i)^abc$", ["aBc"], ["ab"]),
        ("(?i)abc", ["aBc"], ["ab"]),
    ],
    ids=str,
)
def test_a_patterns_anchors_and_flags_hold_within_its_string(frame, pattern, valid, invalid):
    regex, holding = FRAMES[frame]
    grammar, refusal = judged(regex.replace("VALUE", as_the_router_has(pattern)), is_regex=True)
    assert not refusal
    texts = [json.dumps(holding(text)) for text in valid + invalid]
    assert admitted(grammar, texts) == texts[: len(valid)]
    jsonschema.validate(valid, {"items": {"pattern": pattern}})


@pytest.mark.parametrize("regex", ['("^abc")', r'\{"a": ?("abc$")\}', r'\{[ ]?"a"[ ]?:[ ]?"^abc"[ ]?\}'])
def test_quotes_hold_no_anchor_in_an_expression_of_another_form(regex):
    assert "no text can match" in judged(regex, is_regex=True).refusal
