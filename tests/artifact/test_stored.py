import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shard.artifact.stored import is_intact, sealed
from shard.backends.neuron.native.record import RECORD_FILE, GraphRecord
from tests.artifact.pin_exports import EXPORTS, native_exports

VALUES = st.text() | st.floats(allow_nan=False, allow_infinity=False) | st.lists(st.integers())


@given(st.dictionaries(st.text(), VALUES, min_size=1), st.booleans())
def test_a_checksum_holds_whatever_was_stored_and_however_it_is_indented(content, nested):
    text = sealed(json.dumps(content), nested)
    stored = json.loads(text)

    assert is_intact(text) and is_intact(json.dumps(stored, indent=2) + "\r\n")
    (stored["record"] if nested else stored)["one more"] = 1
    assert not is_intact(json.dumps(stored))


@pytest.mark.parametrize("nested", [False, True])
def test_a_blank_inside_a_string_counts(nested):
    text = sealed(r'{"name": "a\" b"}', nested)

    assert is_intact(text) and not is_intact(text.replace(" b", "b"))


@pytest.mark.parametrize("name", native_exports("gemma2"))
def test_what_is_written_today_is_what_an_earlier_release_wrote(name, tmp_path):
    compiled = EXPORTS / name / "compiled"
    GraphRecord.read(compiled).write(tmp_path)

    assert is_intact((tmp_path / RECORD_FILE).read_text())
    written, pinned = (json.loads((folder / RECORD_FILE).read_text()) for folder in (tmp_path, compiled))
    assert written["record"] == pinned["record"]
