import json
import shutil
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from shard.text import PromptTooLongError, StopStrings, TextStream, Vocabulary
from shard.types import SetupError
from tests.support.models import BOS, END_OF_TURN, EOS


def sentencepiece_style():
    """Llama 2's kind: spaces live inside tokens, and unknown characters fall back on bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    ends = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    return Vocabulary(tokenizer, BOS, frozenset([EOS]))


@pytest.fixture(scope="module")
def byte_level(tiny_model):
    return Vocabulary.load(tiny_model())


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def vocabulary(request, byte_level):
    return byte_level if request.param == "byte-level" else sentencepiece_style()


def pieces_of(vocabulary, prompt, output):
    stream = TextStream(vocabulary, vocabulary.encode(prompt, False))
    pieces = [stream.push(token, last=place == len(output) - 1) for place, token in enumerate(output)]
    return pieces, stream.whole(output)


words = st.text("ab \n😀é語", min_size=1, max_size=12)


@given(prompt=words, text=words)
def test_pieces_join_to_the_text_after_any_prompt(vocabulary, prompt, text):
    pieces, whole = pieces_of(vocabulary, prompt, vocabulary.encode(text, False))
    assert "".join(pieces) == whole == text


def test_a_character_is_held_until_its_last_byte(vocabulary):
    assert pieces_of(vocabulary, "a", vocabulary.encode("😀b", False))[0] == ["", "", "", "😀", "b"]


def test_output_that_ends_inside_a_character_loses_nothing_before_it(vocabulary):
    output = vocabulary.encode("ab😀", False)[:-1]
    pieces, whole = pieces_of(vocabulary, "a", output)
    assert "".join(pieces) == whole == vocabulary.decode(output)
    assert whole.startswith("ab\ufffd")


def test_special_tokens_are_streamed_but_left_out_of_the_whole(byte_level):
    pieces, whole = pieces_of(byte_level, "a", [*byte_level.encode("b", False), END_OF_TURN, EOS])
    assert (pieces, whole) == (["b", "<|eot|>", "</s>"], "b")


def test_special_tokens_are_added_as_asked_and_never_twice(byte_level):
    text = byte_level.encode("Paris", False)
    assert BOS not in text
    assert byte_level.encode("Paris", True) == byte_level.encode("Paris", None) == [BOS, *text]
    assert byte_level.encode("<s>Paris", None) == byte_level.encode("<s>Paris", False) == [BOS, *text]


@pytest.mark.parametrize("add", [True, False])
@pytest.mark.parametrize("truncate", [3, 5, 100])
def test_truncation_drops_text_from_the_left_as_the_tokenizer_itself_would(vocabulary, add, truncate):
    oracle = Tokenizer.from_str(vocabulary.tokenizer.to_str())
    oracle.enable_truncation(truncate, direction="left")
    text = "a b b a a b a b b"
    assert vocabulary.encode(text, add, truncate) == oracle.encode(text, add_special_tokens=add).ids


def test_truncating_to_one_token_gives_one_token(vocabulary):
    assert vocabulary.encode("a b", True, 1) == [BOS]


def test_eos_ids_come_from_every_file(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|eot|>"}}))
    vocabulary = Vocabulary.load(folder)
    assert vocabulary.eos_ids == {2, 7, END_OF_TURN} < vocabulary.special_ids


@pytest.mark.parametrize(
    ("config", "ends"),
    [
        ({"model_type": "llava", "text_config": {"eos_token_id": 3}}, ["a"]),
        ({"model_type": "unknown", "eos_token_id": [3], "text_config": {"eos_token_id": [4]}}, ["a", "b"]),
        ({"model_type": "gpt_oss"}, ["<|return|>", "<|call|>"]),
        ({"model_type": "gemma4"}, ["<turn|>", "<|tool_response>"]),
        ({"model_type": "gemma4_text"}, ["<turn|>", "<|tool_response>"]),
        ({"model_type": "muse_glimmer"}, ["<|eot|>"]),
        ({"model_type": "olmo3"}, ["<|im_end|>"]),
        ({"model_type": "llama"}, []),
    ],
    ids=str,
)
def test_with_no_generation_config_the_text_model_and_the_family_end_a_turn(config, ends, tmp_path):
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate("xyzab")}, []))
    tokenizer.add_special_tokens(["<|return|>", "<|call|>", "<|end|>", "<|eot|>", "<|eom|>"])
    tokenizer.add_special_tokens(["<turn|>", "<|tool_response>", "<tool_call|>", "<|im_end|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Vocabulary.load(tmp_path).eos_ids == set(map(tokenizer.token_to_id, ends))


def test_an_unreadable_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(SetupError, match="Cannot read the tokenizer.*tokenizer.json"):
        Vocabulary.load(tmp_path)


def test_output_cut_inside_a_run_of_bytes_keeps_its_whole_characters(vocabulary):
    pieces, whole = pieces_of(vocabulary, "a", vocabulary.encode("語語語", False)[:7])
    assert "".join(pieces) == whole == "語語\ufffd"


@given(prompt=words, data=st.lists(st.sampled_from(b"a \xe8\xaa\x9e\xf0\x9f\xff\xef\xbf\xbd"), min_size=1))
def test_any_bytes_read_as_python_reads_them(prompt, data):
    beyond_the_tokenizer = 999
    output = [id_ for byte in data for id_ in (3 + byte, beyond_the_tokenizer)]
    pieces, whole = pieces_of(sentencepiece_style(), prompt, output)
    assert "".join(pieces) == whole == bytes(data).decode(errors="replace")


def test_a_long_run_of_invalid_bytes_is_streamed_at_a_constant_cost(vocabulary):
    stream, stray = TextStream(vocabulary, [BOS]), vocabulary.encode("語", False)[-1]
    with mock.patch.object(vocabulary, "decode", wraps=vocabulary.decode) as decode:
        pieces = [stream.push(stray) for _ in range(500)]
    assert max(len(call.args[0]) for call in decode.call_args_list) <= 5
    assert 450 < len("".join(pieces)) < 500
    assert "".join(pieces) + stream.push(stray, last=True) == "\ufffd" * 501


def prompt_tokens(vocabulary, ids):
    texts = vocabulary.spellings(ids)
    return [vocabulary.token(id_, 0.0)._replace(text=text) for id_, text in zip(ids, texts, strict=True)]


@given(text=words)
def test_generated_tokens_their_alternatives_and_prompt_tokens_are_spelt_alike(vocabulary, text):
    ids, stream = vocabulary.encode(text, False), TextStream(vocabulary, vocabulary.encode("a", False))
    as_prompt = prompt_tokens(vocabulary, ids)
    assert "".join(token.text for token in as_prompt) == text
    for token in as_prompt:
        assert stream.push(token.id) == token.text
        assert stream.alternative(token.id, 0.0) == token


def test_a_token_on_its_own_has_its_leading_space(vocabulary):
    assert "".join(vocabulary.token(id_, 0).text for id_ in vocabulary.encode(" a b", False)) == " a b"


@given(text=words)
def test_a_reply_begins_as_the_tokenizer_decodes_the_new_tokens(vocabulary, text):
    ids = vocabulary.encode(text, False)
    first, *others = prompt_tokens(vocabulary, ids)
    content = "".join(token.text for token in (vocabulary.as_first(first), *others))
    assert content == vocabulary.tokenizer.decode(ids)


@pytest.mark.parametrize("truncate", [0, 10**6])
@pytest.mark.parametrize("unit", ["a", "a b "])
def test_a_huge_prompt_is_refused_from_its_start(vocabulary, unit, truncate):
    with (
        mock.patch.object(vocabulary, "_tokenize", wraps=vocabulary._tokenize) as tokenize,
        pytest.raises(PromptTooLongError, match="in its first 20800 characters, and the limit is 100"),
    ):
        vocabulary.encode(unit * (2_000_000 // len(unit)), True, truncate, limit=100)
    assert [len(call.args[0]) for call in tokenize.call_args_list] == [20_800]


def test_a_limit_changes_no_prompt_that_fits_or_is_truncated_to_fit(vocabulary):
    assert vocabulary.encode("a b " * 9000, True, 50, limit=50) == vocabulary.encode("a b " * 9000, True, 50)
    sparse = Vocabulary(Tokenizer(models.WordLevel({"?": 0}, "?")), None, frozenset())
    assert sparse.encode("a" * 100_000, limit=1) == [0]


@given(
    st.lists(st.text("ab", max_size=3), max_size=10),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_a_stop_string_is_found_at_the_first_piece_that_completes_it(pieces, stops):
    finder = StopStrings(stops)
    for count, piece in enumerate(pieces, 1):
        due = any(stop in "".join(pieces[:count]) for stop in stops)
        assert finder.found_after(piece) == due
        if due:
            break


@pytest.mark.parametrize("add_special_tokens", [True, False, None])
@pytest.mark.parametrize(
    ("text", "is_skipped"),
    [
        ("<s>" + "ab a é b" * 9000, True),
        ("ab" * 40_001, False),
        ("ab" * 400_001, True),
        ("a" * 800_003, True),
        ("a b " * 9000 + "a" * 30_001, False),
        ("青空の下で、" * 12_000, True),
        ('{"a":1},' * 9000, True),
    ],
    ids=["words", "one word", "one huge word", "one letter", "a long last word", "Japanese", "compact JSON"],
)
def test_truncation_skips_a_long_middle_and_changes_no_token(
    vocabulary, text, is_skipped, add_special_tokens
):
    whole = vocabulary.encode(text, add_special_tokens)
    with mock.patch.object(vocabulary, "_tokenize", wraps=vocabulary._tokenize) as tokenize:
        kept = vocabulary.encode(text, add_special_tokens, truncate=50)
    assert kept == (whole[-50:] if add_special_tokens is False else whole[:1] + whole[-49:])
    assert (sum(len(call.args[0]) for call in tokenize.call_args_list) < len(text) / 4) == is_skipped
