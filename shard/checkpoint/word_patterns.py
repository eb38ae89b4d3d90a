"""The patterns that cut a text into words, where transformers 5 overrules the one in tokenizer.json.

Some fine-tunes of Qwen3.5 were saved with the pattern of Qwen2, and some of Mistral's files have a wrong one.
"""

from collections.abc import Mapping

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MISTRALS = ("mistral", "mistral3", "ministral", "ministral3")

TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


def _qwens(letters: str) -> str:
    endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    return rf"{endings}|{_LEAD}[{letters}]+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def word_pattern(model_type: str, settings: Mapping[str, object]) -> str | None:
    """For these settings of tokenizer_config.json. None if the file's own stands."""
    named = str(settings.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type.startswith("qwen3_5") or named == "Qwen3_5Tokenizer":
        return _qwens(r"\p{L}\p{M}")  # a combining mark is a part of its word
    if model_type.startswith("qwen") and named in ("", "Qwen2Tokenizer"):
        return _qwens(r"\p{L}")
    return TEKKEN_WORDS if model_type in _MISTRALS and settings.get("fix_mistral_regex") else None
