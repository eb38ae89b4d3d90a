import json

from hypothesis import given
from hypothesis import strategies as st

from launcher.front.core.reply_writer import to_json

TEXTS = st.text('\\"\0\nué\u2028😀', max_size=8)


@given(st.dictionaries(TEXTS, st.lists(TEXTS, max_size=3), max_size=3))
def test_json_is_escaped_as_the_standard_library_does(content):
    assert to_json(content) == json.dumps(content, separators=(",", ":"))
