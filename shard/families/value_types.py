"""The kinds of value that a model's JSON files must have. transformers and peft take "false" for true."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shard.types import SetupError


class Kind(NamedTuple):
    accepts: Callable[[Any], bool]
    wording: str


def _are_ids(value: object) -> bool:
    return all(type(item) is int for item in (value if isinstance(value, list) else [value]))


TEXT = Kind(lambda value: isinstance(value, str), "a string")
LIST = Kind(lambda value: isinstance(value, list), "a list")
OBJECT = Kind(lambda value: isinstance(value, dict), "an object")
SWITCH = Kind(lambda value: value in (True, False), "true or false, without quotes")
NUMBER = Kind(lambda value: type(value) in (int, float), "a number, without quotes")
COUNT = Kind(
    lambda value: type(value) is int and value > 0, "a whole number above 0, without quotes or point"
)
TOKEN_IDS = {
    "(bos|eos)_token_id": Kind(_are_ids, "a whole number or a list of them, without quotes or point")
}


def check_kinds(content: Mapping[str, object], where: str, kinds: Mapping[str, Kind]) -> None:
    """`kinds` is keyed by patterns for the names. A null stands for a value that is not given."""
    for name, value in content.items():
        for pattern, kind in kinds.items():
            if value is not None and re.fullmatch(pattern, name) and not kind.accepts(value):
                raise SetupError(f"{where} has {name}={repr(value)[:200]}", f"make {name} {kind.wording}.")
