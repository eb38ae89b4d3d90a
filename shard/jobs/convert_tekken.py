"""`python -m shard.jobs.convert_tekken FILE OUT`: make a tokenizer.json that gives a tekken.json's ids.

Mistral's format lists pieces of bytes by rank, as tiktoken does. Their ids follow the special tokens'.
"""

import base64
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from shard.jobs.frame import run_job
from shard.system.files import read_json
from shard.text import LETTER_OF
from shard.types import SetupError

# Files up to this version may leave these out.
_LAST_IMPLICIT_VERSION = 7
_IMPLICIT_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def convert_tekken(file: str, out: str) -> None:
    content = read_json(Path(file))
    try:
        tokenizer = _tokenizer(content)
    except Exception as error:  # the tokenizers library raises nothing narrower for a bad pattern
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SetupError(f"{file} is not a whole Tekken tokenizer: {cause}", "download it again.") from error
    tokenizer.save(str(Path(out) / "tokenizer.json"))


def _tokenizer(content: dict[str, Any]) -> Tokenizer:
    config, specials = content["config"], _specials(content)
    count = config["default_vocab_size"] - len(specials)  # the file lists more than the model has
    listed = content["vocab"][:count]
    ranks = {_spelt(base64.b64decode(each["token_bytes"])): each["rank"] for each in listed}
    if list(ranks.values()) != list(range(count)):
        raise ValueError(f"its vocab does not begin with {count} different pieces in order of rank")
    if any(_spelt(bytes([byte])) not in ranks for byte in range(256)):
        raise ValueError("its vocab lacks a piece for some byte")
    ids = {text: place for place, text in enumerate([*specials, *ranks])}
    if len(ids) != config["default_vocab_size"]:
        raise ValueError("it lists a special token twice, or also as a piece")
    merges = [pair for piece in ranks if (pair := _last_merge(piece, ranks))]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(config["pattern"]), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in specials])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ids["<s>"])])
    return tokenizer


def _specials(content: dict[str, Any]) -> list[str]:
    config, listed = content["config"], content.get("special_tokens")
    if listed is not None:
        named = {each["rank"]: each["token_str"] for each in listed}
    elif int(config["version"].removeprefix("v")) <= _LAST_IMPLICIT_VERSION:
        named = dict(enumerate(_IMPLICIT_SPECIALS))
    else:
        raise KeyError("special_tokens")
    places = range(config["default_num_special_tokens"])
    if not all(rank in places for rank in named) or len(places) > config["default_vocab_size"]:
        raise ValueError(f"its special tokens do not fit their {len(places)} places")
    return [named.get(place, f"<SPECIAL_{place}>") for place in places]


def _spelt(piece: bytes) -> str:
    return piece.decode("latin-1").translate(LETTER_OF)


def _last_merge(piece: str, ranks: dict[str, int]) -> tuple[str, str] | None:
    """The two parts that join to make the piece. Merging by rank reaches it in only one way, or in none."""
    parts = list(piece)
    while len(parts) > 2:
        rank, at = min((ranks.get(a + b, len(ranks)), at) for at, (a, b) in enumerate(pairwise(parts)))
        if rank == len(ranks):
            return None
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return (parts[0], parts[1]) if len(parts) == 2 else None


if __name__ == "__main__":
    run_job(convert_tekken)
