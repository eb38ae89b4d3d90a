"""Checking the keys of a quantization_config. One that we do not know may change what the tensors mean."""

import re
from collections.abc import Mapping
from typing import Any

from shard.families.value_types import Kind, check_kinds
from shard.types import SetupError

Settings = Mapping[str, Any]
Rules = Mapping[str, Kind | tuple[object, ...]]  # by a pattern for the keys: a kind, or the values we have

# For what only guided the quantiser, chooses a GPU's kernels, or shows in the tensors themselves.
ANY = Kind(lambda value: True, "anything")
GROUP_SIZE = Kind(lambda value: type(value) is int and (value > 0 or value == -1), "above 0, or -1")
BLOCK = Kind(
    lambda value: (
        isinstance(value, list) and len(value) == 2 and all(type(n) is int and n > 0 for n in value)
    ),
    "a list of two whole numbers above 0",
)
SECTIONS = Kind(
    lambda value: isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()),
    "an object of objects",
)
OTHER_CHECKPOINT = "use the 16-bit checkpoint, or one that was quantised in another way."

_OF_EVERY_FORMAT = {
    "quant_method|modules_to_(not_)?convert|ignore|ignored_layers|exclude_modules|dequantize": ANY
}


def check_keys(settings: Settings, where: str, rules: Rules, required: tuple[str, ...] = ()) -> None:
    """A null stands for a value that is not given, and so does false or nothing under an unknown key."""
    rules = {**_OF_EVERY_FORMAT, **rules}
    check_kinds(settings, where, {pattern: rule for pattern, rule in rules.items() if isinstance(rule, Kind)})
    for key, value in settings.items():
        rule = next((rule for pattern, rule in rules.items() if re.fullmatch(pattern, key)), None)
        if rule is None and value:
            raise SetupError(
                f"{where} sets {key}={value!r:.200}, which we do not implement",
                f"{OTHER_CHECKPOINT} If that key has no effect on inference, remove it.",
            )
        if rule is None or isinstance(rule, Kind) or value is None:
            continue
        if not any(type(value) is type(each) and _folded(value) == _folded(each) for each in rule):
            raise SetupError(
                f"{where} sets {key}={value!r:.200}, and we implement only {', '.join(map(str, rule))}",
                OTHER_CHECKPOINT,
            )
    if missing := next((key for key in required if settings.get(key) is None), None):
        raise SetupError(f"{where} does not give {missing}", "use the config.json that the quantiser wrote.")


def _folded(value: object) -> object:
    return value.lower() if isinstance(value, str) else value
