from tokenizers import Tokenizer, decoders, models

from shard.engine.marker import TextMarker
from shard.text import Vocabulary


def test_half_a_character_after_the_marker_overruns_it():
    # In the byte-level alphabet, Ã is the first byte of é, and Ġ is a space.
    tokenizer = Tokenizer(models.BPE({"a": 0, ">": 1, ">Ġ": 2, ">Ã": 3, "Ã": 4}, []))
    tokenizer.decoder = decoders.ByteLevel()
    marker = TextMarker(">", Vocabulary(tokenizer, None, frozenset()), [0])
    assert [marker.is_overrun_by(token) for token in range(5)] == [False, False, False, True, False]
