"""Recognises an API key that was meant and did not arrive, which would leave the server open."""

import difflib
import re
from collections.abc import Mapping, Sequence

from launcher.settings.flags import Typed
from shard.environment import tidy
from shard.types import SetupError

_BLANK = re.compile(r"[\s\\\"'`\u2018\u2019\u201c\u201d]*")
_PLACEHOLDERS = (
    r"\$[A-Z_][A-Z0-9_]*|(?i:\$\w*(key|token|secret)\w*)",  # but `$ecret` may be somebody's key
    r".*(\$\{[\w.]+([-:?+=].*)?\}|\{\{.*\}\}).*|\$\(.*\)",  # shells, Compose, Kubernetes and templates
    r"%\w+%|(?i:\$env:\w+)|#?\{\w+\}#?|<[\w .-]+>",
    r"(arn:aws[\w-]*:|op://).*",  # where a secret is kept, in place of the secret
    r"(?i:none|null|nil|undefined)",  # how programs print a missing value
    r"serve",  # the word after `--api-key $UNSET`
)
_PLACEHOLDER = re.compile("|".join(_PLACEHOLDERS))

# Names are compared by their letters and digits alone.
_FOR_THIS_SERVER = re.compile(r"NEURON[SHARD]{4,6}|TGI|TEXTGENERATION(INFERENCE)?")
_FOR_ANY_MODEL_SERVER = re.compile(r"|NEURON|SHARD|HF|SM|SMON|OPTION")
_CREDENTIAL = re.compile(r"(SERVER|HTTP|ACCESS|API|AUTH|BEARER|SECRET)*(KEYS?|TOKEN|SECRET|PASSWORD)")
_LONGEST_NAME = 100


def check_key_is_there(flags: Sequence[Typed], environ: Mapping[str, str]) -> None:
    """Checks the flags or, with none, the variable. With neither, a key may be under another name."""
    typed = flags or [Typed(name, text) for name, text in environ.items() if name == "API_KEY"]
    for origin, raw in typed:
        is_blank = _BLANK.fullmatch(tidy(raw))
        if is_blank or _PLACEHOLDER.fullmatch(tidy(raw)):
            raise SetupError(
                f"{origin} is {'empty' if is_blank else 'a placeholder and not a key'}, as when a secret is "
                "missing, so it would protect nothing",
                f"give {origin} the key itself, or remove it to serve without one",
            )
    misnamed = [ascii(name) for name, text in environ.items() if _is_meant_as_key(name, tidy(text))]
    if misnamed and not typed:
        raise SetupError(
            f"The variable {misnamed[0]} looks meant as this server's key, but nothing reads it, so the "
            "server would be open",
            "rename it to API_KEY, with the key itself as its value, or unset it to serve without a key",
        )


def _is_meant_as_key(name: str, text: str) -> bool:
    """OPENAI_API_KEY and its like name another service, and lie in many a shell."""
    if len(name) > _LONGEST_NAME or text.startswith("hf_"):  # the hub's tokens begin like that
        return False
    letters = re.sub(r"[^A-Z0-9]|(FILE|PATH)$", "", name.upper())
    for prefix, rest in ((letters[:cut], letters[cut:]) for cut in range(len(letters))):
        if _FOR_THIS_SERVER.fullmatch(prefix) and (_CREDENTIAL.fullmatch(rest) or _spells_api_key(rest)):
            return True
        if _FOR_ANY_MODEL_SERVER.fullmatch(prefix) and _spells_api_key(rest):
            return True
    return False


def _spells_api_key(letters: str) -> bool:
    """But for letters that are swapped, or for one that is missing or added."""
    is_close = letters.startswith("AP") and difflib.SequenceMatcher(None, letters, "APIKEY").ratio() >= 0.9
    return is_close or sorted(letters) == sorted("APIKEY")
