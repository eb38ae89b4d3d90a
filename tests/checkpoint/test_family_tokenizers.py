"""The tokenizers of families that transformers 4.47 lacks give the ids of transformers 5, on both stacks."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from launcher.chat.messages import Message
from launcher.chat.templates import ChatTemplates
from shard.checkpoint.definitive import load_definitive, write_definitive
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.source import Source
from shard.checkpoint.spec import ModelSpec, sketch
from shard.checkpoint.tokenizer import TokenizerFiles
from shard.text import LETTER_OF

TEXT = "It's aB कि 12 e\u0301"
FILES = ["It", "'s", " aB", " क", "ि", " 12", " e", "\u0301"]
QWEN2 = ["It", "'s", " aB", " क", "ि", " ", "1", "2", " é"]
QWEN3_5 = ["It", "'s", " aB", " कि", " ", "1", "2", " é"]
TEKKEN = ["It", "'s", " a", "B", " कि", " ", "1", "2", " e\u0301"]
IS_NEW = int(transformers.__version__.partition(".")[0]) >= 5


def spelt(text):
    return text.encode().decode("latin-1").translate(LETTER_OF)


def publish(folder, config, settings, fillers=0):
    """With a tokenizer in which each word of any of those patterns is one token."""
    words = map(spelt, [*TEKKEN, *QWEN3_5, *QWEN2, *FILES])  # a word merges before its parts do
    merges = {(word[:end], word[end]): None for word in words for end in range(1, len(word))}
    pieces = [*LETTER_OF.values(), *map("".join, merges), *(f"filler{number}" for number in range(fillers))]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=False)])
    if fillers:  # Mistral's is a pattern and then the bytes
        bytes_alone = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), bytes_alone])
    tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def serve(folder):
    """The tokenizer, and the folder in which it is written."""
    source = Source.open(str(folder), None, HubAccess(None, None))
    config = source.json("config.json")
    files = TokenizerFiles.find(Checkpoint(source, source, ModelSpec(config, sketch(config))))
    (served := folder / "served").mkdir()
    write_definitive(load_definitive(files.vocabulary[0], files.settings()), files.chat_settings(), served)
    return Tokenizer.from_file(str(served / "tokenizer.json")), served


def assert_tokens(folder, text, tokens):
    tokenizer, served = serve(folder)
    ids = tokenizer.encode(text).ids
    assert [tokenizer.decode([id_], skip_special_tokens=False) for id_ in ids] == tokens
    assert transformers.AutoTokenizer.from_pretrained(folder if IS_NEW else served)(text).input_ids == ids
    return served


@pytest.mark.parametrize(
    ("family", "named", "words"),
    [
        ("qwen3_5", "Qwen2Tokenizer", QWEN3_5),
        ("qwen3_5_moe", "TokenizersBackend", QWEN3_5),
        ("qwen3_5_text", "Qwen3_5Tokenizer", QWEN3_5),
        ("qwen3_next", "Qwen2TokenizerFast", QWEN2),
        ("qwen3_vl", None, QWEN2),
        ("qwen3_moe", "TokenizersBackend", FILES),
        ("olmo3", "GPT2Tokenizer", FILES),
        ("mistral3", "TokenizersBackend", FILES),
    ],
)
def test_words_are_cut_as_the_familys_class_cuts_them(family, named, words, tmp_path):
    publish(tmp_path, {"model_type": family}, {"tokenizer_class": named})
    assert_tokens(tmp_path, TEXT, words)


def test_mistrals_pattern_is_mended_where_the_settings_ask_for_it(tmp_path):
    settings = {"tokenizer_class": "TokenizersBackend", "fix_mistral_regex": True}
    # transformers tells Tekken by its size.
    publish(tmp_path, {"model_type": "mistral3"}, settings, fillers=100_000 if IS_NEW else 1)
    assert_tokens(tmp_path, TEXT, TEKKEN)


def test_a_file_that_transformers_5_saved_says_alone_whether_a_text_starts_with_bos(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "backend": "tokenizers"}
    publish(tmp_path, {"model_type": "nemotron_h"}, settings)
    assert_tokens(tmp_path, "It", ["It"])


@pytest.mark.parametrize(
    "settings",
    [
        {"eot_token": "<turn|>", "extra_special_tokens": ["<|video|>"]},
        {"extra_special_tokens": {"eot_token": "<turn|>", "video_token": "<|video|>"}},
    ],
    ids=str,
)
def test_a_token_in_a_role_of_the_models_own_is_one_token_and_reaches_the_template(settings, tmp_path):
    template = {"tokenizer_class": "TokenizersBackend", "chat_template": "{{ eot_token }}"}
    publish(tmp_path, {"model_type": "gemma4"}, settings | template)
    tokenizer, served = serve(tmp_path)
    assert tokenizer.encode("<turn|><|video|>").tokens == ["<turn|>", "<|video|>"]
    assert (
        ChatTemplates.load(served).choose(False).render([Message(role="user", content="")], {}) == "<turn|>"
    )


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize("part", ["text_config", "vision_config"])
def test_a_processors_template_wins_whatever_the_family(file, part, tmp_path):
    publish(
        tmp_path, {"model_type": "unknown", part: {"hidden_size": 8}}, {"chat_template": "the tokenizer's"}
    )
    (tmp_path / "processor_config.json").write_text("{}")
    (tmp_path / file).write_text(json.dumps({"chat_template": "the processor's"}))
    assert ChatTemplates.load(serve(tmp_path)[1]).source == "the processor's"
