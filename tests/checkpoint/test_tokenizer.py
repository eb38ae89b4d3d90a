"""The one tokenizer.json that we write counts as transformers does with the files that came."""

import json

import pytest
import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from shard.jobs.convert_tokenizer import convert_tokenizer
from tests.support.checkpoints import assert_says, edit_json, finding, refusal, served_dir
from tests.support.models import BOS, EOS, VOCAB_SIZE

SETTINGS = "tokenizer_config.json"
TEXTS = [
    "The capital of France is Paris.",
    " a little model",
    "é 🙂",
    "the Seine</s>",
    "to <|im_end|> the sea",
]


def ours(served):
    return Tokenizer.from_file(str(served / "tokenizer.json"))


def written(served):
    return json.loads((served / SETTINGS).read_text())


def assert_counts_as_transformers(folder):
    served = served_dir(folder)
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids

    assert [ours(served).encode(text).ids for text in TEXTS] == expected
    assert AutoTokenizer.from_pretrained(served)(TEXTS).input_ids == expected  # as TGI's router loads it


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"eos_token": "<|im_end|>"},
        {"additional_special_tokens": ["<|im_end|>"]},
        {"added_tokens_decoder": {str(VOCAB_SIZE): {"content": "<|im_end|>", "special": True}}},
    ],
    ids=str,
)
def test_tokens_declared_beside_the_tokenizer_are_in_it(changes, copy_of):
    folder = copy_of()
    edit_json(folder / SETTINGS, **changes)

    assert_counts_as_transformers(folder)


def test_a_vocabulary_with_merges_is_converted(copy_of, jobs):
    folder = copy_of("gpt2")
    ours(folder).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / SETTINGS, tokenizer_class="GPT2Tokenizer")

    assert_counts_as_transformers(folder)
    assert jobs == ["convert_tokenizer"]


@pytest.fixture
def llama_2_style(copy_of, jobs):
    folder = copy_of()
    (folder / "tokenizer.json").unlink()
    edit_json(folder / SETTINGS, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[:2]),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            minloglevel=2,
        )
    return folder


def test_a_sentencepiece_model_is_converted(llama_2_style):
    original = sentencepiece.SentencePieceProcessor(str(llama_2_style / "tokenizer.model"))

    assert ours(served_dir(llama_2_style)).encode(TEXTS[0]).ids == [BOS, *original.encode(TEXTS[0])]


def test_a_damaged_sentencepiece_model_is_not_reported_as_absent(llama_2_style):
    (llama_2_style / "tokenizer.model").write_bytes(b"\x0a\xff damaged")

    assert_says(refusal(llama_2_style), "The tokenizer is there, but")


@pytest.mark.parametrize(("bos", "eos"), [(True, False), (False, False), (True, True)])
def test_llamas_switches_for_bos_and_eos_are_obeyed(bos, eos, copy_of):
    folder = copy_of()
    body = ours(folder).encode("Paris", add_special_tokens=False).ids
    edit_json(folder / SETTINGS, tokenizer_class="LlamaTokenizerFast", add_bos_token=bos, add_eos_token=eos)

    served, framed = ours(served_dir(folder)), [BOS] * bos + body + [EOS] * eos
    assert served.encode("Paris").ids == framed
    assert served.encode("Paris", "Paris").ids == framed * 2  # as a reranker reads them


def test_padding_and_truncation_left_on_by_training_are_switched_off(copy_of):
    folder = copy_of()
    tokenizer = ours(folder)
    expected = tokenizer.encode(TEXTS[0]).ids
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))

    assert ours(served_dir(folder)).encode(TEXTS[0]).ids == expected


def test_a_template_file_wins_over_the_settings_and_the_flag_over_both(copy_of, tmp_path):
    folder = copy_of()
    (folder / "chat_template.jinja").write_bytes(b"from the\r\nfile")
    edit_json(tmp_path / "mine.json", chat_template="from the flag")

    assert written(served_dir(folder))["chat_template"] == "from the\nfile"
    served = served_dir(folder, tokenizer_config_path=str(tmp_path / "mine.json"))
    assert (written(served)["chat_template"], written(served)["eos_token"]) == ("from the flag", "</s>")
    assert_says(refusal(folder, tokenizer_config_path=str(tmp_path / "no.json")), "Cannot read", "no.json")


def test_malformed_settings_are_named(copy_of):
    folder = copy_of()
    edit_json(folder / SETTINGS, tokenizer_class="LlamaTokenizer", add_bos_token="false")
    assert_says(refusal(folder), "add_bos_token is 'false', not true or false")

    edit_json(folder / SETTINGS, add_bos_token=True, chat_template=3)
    assert_says(refusal(folder), "chat_template in", "is not text")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"add_prefix_space": "false"}, "add_prefix_space='false'"),
        ({"clean_up_tokenization_spaces": "False"}, "clean_up_tokenization_spaces='False'"),
        ({"add_eos_token": "true"}, "add_eos_token is 'true'"),
        ({"model_max_length": "2048"}, "model_max_length='2048'"),
        ({"additional_special_tokens": "<|im_end|>"}, "make additional_special_tokens a list"),
        ({"eos_token": 2}, "make eos_token the token's text"),
        ({"eos_token": {"content": "</s>", "lstrip": "false"}}, "lstrip='false'"),
        (
            {"chat_template": [{"name": "default", "text": "x"}]},
            "no \"template\" text; its keys are 'name', 'text'",
        ),
        ({"chat_template": [{"name": "default", "template": "x"}, "y"]}, "Entry 2 of chat_template"),
    ],
    ids=str,
)
def test_a_value_of_the_wrong_kind_is_refused_by_doctor_with_its_file(changes, words, copy_of, tmp_path):
    folder = copy_of()
    edit_json(mine := tmp_path / "mine.json", **changes)
    assert_says(finding("tokenizer", folder, tokenizer_config_path=str(mine)), "fail", str(mine), words)

    edit_json(folder / SETTINGS, **changes)
    assert_says(finding("tokenizer", folder), "fail", str(folder / SETTINGS), words)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("a\n{% for m in messages %}", "is broken at line 2"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ([{"name": "Default", "template": "x"}], "is named default"),
        pytest.param("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "nested too deeply", id="deep"),
    ],
)
def test_a_template_that_cannot_serve_is_reported_before_the_model_loads(template, words, copy_of, tmp_path):
    folder = copy_of()
    edit_json(mine := tmp_path / "mine.json", chat_template=template)
    assert_says(refusal(folder, tokenizer_config_path=str(mine)), str(mine), words)

    edit_json(folder / SETTINGS, chat_template=template)
    assert_says(finding("tokenizer", folder), "warn: chat requests will fail", SETTINGS, words)


def test_the_tags_that_transformers_adds_to_jinja_are_no_fault(copy_of):
    template = "{% for m in messages %}{% generation %}x{% endgeneration %}{% break %}{% endfor %}"
    edit_json((folder := copy_of()) / SETTINGS, chat_template=template)

    assert finding("tokenizer", folder).startswith("ok")


@pytest.mark.parametrize(
    ("family", "named"),
    [("qwen3", None), ("qwen3_next", None), ("qwen3", "Qwen2Tokenizer"), ("qwen3_5", "Qwen3_5Tokenizer")],
)
def test_the_tokenizer_of_a_family_newer_than_transformers_is_converted(family, named, copy_of, tmp_path):
    folder = copy_of("gpt2")
    original = ours(folder)
    original.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / SETTINGS).write_text(json.dumps({"tokenizer_class": named}))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    convert_tokenizer(str(folder), str(tmp_path), "False")

    assert ours(tmp_path).encode(TEXTS[0]).ids == original.encode(TEXTS[0], add_special_tokens=False).ids


def test_a_text_models_settings_win_over_a_processors_template_as_in_transformers(copy_of):
    edit_json((folder := copy_of()) / "chat_template.json", chat_template="stale")
    assert written(served_dir(folder))["chat_template"] == AutoTokenizer.from_pretrained(folder).chat_template

    edit_json(folder / SETTINGS, drop=["chat_template"])
    assert written(served_dir(folder))["chat_template"] == "stale"


def test_tokenizer_files_for_several_releases_are_refused(copy_of):
    edit_json((folder := copy_of()) / SETTINGS, fast_tokenizer_files=["tokenizer.4.0.0.json"])

    assert_says(refusal(folder), "tokenizer.4.0.0.json", "remove fast_tokenizer_files")
