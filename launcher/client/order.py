"""The order in which requests waste the least work."""

import json
from collections.abc import Mapping

_TEXT_KEYS = ("tools", "system", "instructions", "messages", "prompt", "inputs", "input")
_ENCODER_PATHS = ("/v1/embeddings", "/embed", "/predict", "/rerank")


def sort_key(path: str, body: Mapping[str, object]) -> tuple[str, int, bytes]:
    """Puts prompts that start alike together, so that a prefix is still cached when the next one needs it.

    An encoder reuses nothing, and pads its texts, so those go by length.
    """
    text = json.dumps([body.get("model"), *map(body.get, _TEXT_KEYS)], default=str).encode()
    return (path, -len(text), b"") if path in _ENCODER_PATHS else (path, 0, text)
