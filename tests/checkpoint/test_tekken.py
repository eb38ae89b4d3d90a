"""Mistral's tekken.json. The oracles are tiktoken's rule of merging by rank, and mistral-common."""

import base64
import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from shard.text import Vocabulary
from tests.support.checkpoints import assert_says, refusal, served_dir

PATTERN, SPECIALS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+", 1000
BYTES = [bytes([byte]) for byte in range(256)]


@pytest.fixture
def mistral(copy_of, jobs):
    folder = copy_of("mistral", vocab_size=1260)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()

    def with_pieces(*pieces, more=None, **config):
        vocab = [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate([*BYTES, *pieces])
        ]
        sizes = {"default_vocab_size": SPECIALS + len(vocab), "default_num_special_tokens": SPECIALS}
        config = {"pattern": PATTERN, "num_vocab_tokens": len(vocab), "version": "v7", **sizes, **config}
        (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, **(more or {})}))
        return folder

    return with_pieces


def test_ids_are_ranks_after_the_special_tokens(mistral):
    vocabulary = Vocabulary.load(served_dir(mistral(b"ti", b"de", b"tide", b" tide")))

    assert vocabulary.encode("a tide42") == [1, 1097, 1259, 1052, 1050]
    assert vocabulary.encode("[INST]é[/INST]") == [1, 3, 1195, 1169, 4]
    assert vocabulary.decode(vocabulary.encode("tides\n\t潮 ")[1:]) == "tides\n\t潮 "
    assert (vocabulary.eos_ids, vocabulary.special_ids) == ({2}, set(range(SPECIALS)))


def test_listed_special_tokens_and_a_cut_vocabulary_are_obeyed(mistral):
    names = ["<unk>", "<s>", "</s>", "[THINK]"]
    listed = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    folder = mistral(b"ti", b"de", more={"special_tokens": listed}, version="v13", default_vocab_size=1257)

    assert Vocabulary.load(served_dir(folder)).encode("[THINK]tide") == [1, 3, 1256, 1100, 1101]


def merged_by_rank(word, ranks):
    parts = [word] if word in ranks else [bytes([byte]) for byte in word]
    while joins := [(ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]:
        at = min(joins)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [SPECIALS + ranks[part] for part in parts]


@pytest.mark.parametrize("seed", range(4))
def test_any_ranks_give_the_ids_of_merging_by_rank(mistral, seed):
    draw = random.Random(seed)

    def word(longest):
        return "".join(draw.choices("abc", k=draw.randint(2, longest))).encode()

    pieces = list(dict.fromkeys(word(5) for _ in range(120)))
    ranks = {piece: rank for rank, piece in enumerate(BYTES + pieces)}
    vocabulary = Vocabulary.load(served_dir(mistral(*pieces)))
    for text in (word(14) for _ in range(500)):
        assert vocabulary.encode(text.decode(), False) == merged_by_rank(text, ranks)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"version": "v11"}, "lacks 'special_tokens'"),
        ({"default_vocab_size": 1300}, "does not begin with 300 different pieces"),
        ({"default_num_special_tokens": 5}, "do not fit their 5 places"),
        ({"pattern": "("}, "not a whole Tekken tokenizer"),
    ],
    ids=str,
)
def test_a_file_that_mistral_would_refuse_is_refused(mistral, config, words):
    assert_says(refusal(mistral(**config)), "tekken.json", words)


def test_no_choice_is_made_between_it_and_another_tokenizer(mistral):
    ((folder := mistral()) / "tokenizer.model").touch()
    assert_says(refusal(folder), "several tokenizers", "tokenizer.model, tekken.json")


@pytest.mark.slow
def test_a_published_file_gives_mistral_commons_ids(mistral):
    tekken = pytest.importorskip("mistral_common.tokens.tokenizers.tekken")
    published = Path(tekken.__file__).parents[2] / "data/tekken_240911.json"
    ((folder := mistral()) / "tekken.json").write_bytes(published.read_bytes())
    theirs, ours = tekken.Tekkenizer.from_file(published), Vocabulary.load(served_dir(folder))
    draw = random.Random(0)
    texts = [theirs.decode(draw.choices(range(SPECIALS, theirs.n_words), k=40)) for _ in range(3000)]

    for text in (*texts, Path(json.decoder.__file__).read_text()):
        assert ours.encode(text) == theirs.encode(text, bos=True, eos=False)
    assert [ours.decode([each]) for each in range(SPECIALS)] == list(map(theirs.id_to_piece, range(SPECIALS)))
