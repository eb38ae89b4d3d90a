"""Environment variables as people really set them."""

import os

from shard.types import SetupError

_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")
_INVISIBLE = "\ufeff\u200b"


def tidy(raw: str) -> str:
    """Without the spaces and quotes that env files, word processors and `json.dumps` leave around a value."""
    text = raw.strip().strip(_INVISIBLE).strip()
    for _ in range(3):  # quoted by one tool, and again by the next
        if len(text) >= 2 and text[0] + text[-1] in _QUOTES:
            text = text[1:-1].strip()
    return text


def variable(name: str) -> str:
    """The variable's value, tidied. It is empty where the variable is unset."""
    return tidy(os.environ.get(name, ""))


def expand_path(text: str, may_be_url: bool = False) -> str | None:
    """A path with `~` and `$HOME` expanded, which an env file leaves undone. None for `none` and `null`."""
    path = os.path.expandvars(os.path.expanduser(text))
    if path.startswith(("$", "~", *"".join(_QUOTES))) or path.endswith(tuple("".join(_QUOTES))):
        raise ValueError("a path with no stray quote and no unknown variable or user in front")
    if "://" in path and not may_be_url:  # it would be taken for a folder named `s3:`
        raise ValueError("a path on this machine, not a URL")
    return None if path.lower() in ("", "none", "null") else path


def path_variable(name: str) -> str | None:
    try:
        return expand_path(variable(name), may_be_url=name.endswith("_URL"))
    except ValueError as expected:
        raise SetupError(f"{name}={variable(name)} is not valid", f"set {name} to {expected}") from None
