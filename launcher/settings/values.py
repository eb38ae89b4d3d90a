"""Parsers for values as people type them. Each raises ValueError saying what it expects.

A parser returns None for a word such as `none` that means "not set".
"""

import ipaddress
import json
import math
import re
from collections.abc import Callable

Parser = Callable[[str], object]

_TRUE = {"true", "1", "yes", "y", "on"}
_FALSE = {"false", "0", "no", "n", "off"}
_UNSET = {"none", "null"}
_DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
}
# From the most verbose, with the names that TGI and Python use.
_LOG_LEVELS = {
    "trace": "TRACE",
    "debug": "DEBUG",
    "info": "INFO",
    "warn": "WARNING",
    "warning": "WARNING",
    "error": "ERROR",
    "critical": "ERROR",  # the cause of a failure is always shown
    "off": "ERROR",
}


def tidy(raw: str) -> str:
    """Without the spaces and quotes that env files and `json.dumps` leave around a value."""
    text = raw.strip()
    while len(text) >= 2 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1].strip()
    return text


def text(value: str) -> str:
    return value


def optional_text(value: str) -> str | None:
    return None if value.lower() in _UNSET else value


def is_boolean(value: str) -> bool:
    return value.lower() in _TRUE | _FALSE


def boolean(value: str) -> bool | None:
    if value.lower() in _UNSET:
        return None
    if not is_boolean(value):
        raise ValueError("true or false")
    return value.lower() in _TRUE


def integer(least: int, most: int = 2**31 - 1) -> Parser:
    def parse(value: str) -> int | None:
        if value.lower() in _UNSET:
            return None
        whole = re.fullmatch(r"([+-]?[0-9][0-9_]{0,20})(\.0*)?", value)
        if not whole or not least <= (parsed := int(whole[1].replace("_", ""))) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return parsed

    return parse


def number(expected: str, is_valid: Callable[[float], bool]) -> Parser:
    def parse(value: str) -> float | None:
        if value.lower() in _UNSET:
            return None
        try:
            parsed = float(value)
        except ValueError:
            parsed = math.nan
        if not (math.isfinite(parsed) and is_valid(parsed)):
            raise ValueError(expected)
        return parsed

    return parse


def choice(*names: str) -> Parser:
    def parse(value: str) -> str:
        if value.lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return value.lower()

    return parse


def dtype(value: str) -> str | None:
    word = value.lower().removeprefix("torch.")
    for name, aliases in _DTYPES.items():
        if word == name or word in aliases:
            return name
    if word in _UNSET or word == "auto":
        return None
    raise ValueError("float32, bfloat16 or float16 (also written fp32, bf16, fp16)")


def quantization(value: str) -> str | None:
    if value.lower() in _UNSET | _FALSE:
        return None
    if value.lower() not in ("int8", "s8"):
        raise ValueError("int8, the one scheme that Neuron has; TGI's own schemes need a GPU")
    return "int8"


def log_level(value: str) -> str:
    """Of a filter such as `info,text_generation_router=debug`, the most verbose level counts."""
    named = {part.rpartition("=")[2].strip() for part in value.lower().split(",")}
    for word, level in _LOG_LEVELS.items():
        if word in named:
            return level
    raise ValueError("one of trace, debug, info, warn, error")


def origins(value: str) -> tuple[str, ...]:
    """CORS origins, separated by commas or as a JSON list."""
    expected = "* or origins such as https://example.com, separated by commas"
    try:
        items = json.loads(value) if value.startswith("[") else value.split(",")
    except ValueError:
        raise ValueError(expected) from None
    found = tuple(filter(None, (tidy(str(item)).rstrip("/") for item in items)))
    if not all(re.fullmatch(r"\*|null|[a-zA-Z][a-zA-Z0-9+.-]*://[!-~]+", origin) for origin in found):
        raise ValueError(expected)
    return found


def host(value: str) -> str:
    return value.removeprefix("[").removesuffix("]")


def is_ip_address(value: str) -> bool:
    try:
        ipaddress.ip_address(host(value))
    except ValueError:
        return False
    return True


def api_key(value: str) -> str:
    if not re.fullmatch(r"[ -~]+", value):
        raise ValueError("printable ASCII, as it travels in an HTTP header")
    return value


def router(value: str) -> str:
    return value.lower() if value.lower() in ("auto", "builtin", "none") else value
