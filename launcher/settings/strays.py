"""Variables outside the table: those that others read, and those meant for a setting or as the API key."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.settings.flags import Typed
from launcher.settings.setting import Group, Setting
from launcher.settings.table import TABLE
from shard.system.environment import path_variable, tidy, variable
from shard.types import SetupError

# Read by the SDK, the hub library or our children, none of which would remove a pair of quotes.
_PATHS = (
    *("NEURON_SHARD_CACHE", "NEURON_SHARD_PEERS", "NEURON_SHARD_HOST_ROOT", "NEURON_COMPILE_CACHE_URL"),
    *("HF_HOME", "HF_XET_CACHE", "TMPDIR"),
)
_VALUES = (
    *("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES", "NEURON_RT_EXEC_TIMEOUT", "OMP_NUM_THREADS"),
    *("HF_ENDPOINT", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_ENABLE_HF_TRANSFER"),
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
)
_PREFIX = re.compile(r"^(NEURON_SHARD|HF|TGI|SM_ON|SM|OPTION)_")
_LONGEST_NAME = 100
# Without one of these, other weights or another template would answer, and the replies would look right.
CHOOSE_WHAT_ANSWERS = ("revision", "lora_adapters", "tokenizer_config_path")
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


class Stray(NamedTuple):
    name: str
    text: str
    row: Setting | None  # the setting that it seems to be meant for
    note: str


def tidy_environment() -> None:
    """Clean this process's variables once, for every library and child that reads them later."""
    tidied = {name: path_variable(name) for name in _PATHS} | {name: variable(name) for name in _VALUES}
    # Quotes within the compiler's flags are its own.
    if not {'"', "'"} & set(flags := variable("NEURON_CC_FLAGS")):
        tidied["NEURON_CC_FLAGS"] = flags
    for name, value in tidied.items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def misspelt_variables(environ: Mapping[str, str]) -> list[Stray]:
    """Each variable that nothing reads and that looks meant for one of our settings."""
    known = {name: row for row in TABLE for name in row.variables + row.fallbacks}
    by_stem = {_stem(name): name for name in reversed([*known, _PATHS[0]])}
    strays = []
    for name, text in environ.items():
        # Kubernetes sets tcp:// variables for a service that is named neuron-shard.
        if name in (*known, *_PATHS, *_VALUES) or text.startswith("tcp://") or len(name) > _LONGEST_NAME:
            continue
        clean, meant = _clean(name), None
        if clean in known and "_" in clean:
            meant = clean
        elif _PREFIX.match(clean) or clean.startswith(("MAX_", "LORA_")):
            close = difflib.get_close_matches(_stem(clean), by_stem, n=1, cutoff=0.88)
            meant = by_stem[close[0]] if close else None
        elif "_" in clean and (row := known.get(by_stem.get(clean, ""))):
            is_telling = row.group in (Group.SHAPE, Group.SHARD) or row.name in CHOOSE_WHAT_ANSWERS
            meant = by_stem[clean] if is_telling else None
        shown = name if name.isascii() and name.isidentifier() else ascii(name)
        if meant or clean.startswith("HF_MAX_"):
            hint = f"Did you mean {meant}?" if meant else "`neuron-shard --help` lists the limits."
            strays.append(
                Stray(shown, tidy(text), known.get(meant or ""), f"{shown} is not a setting. {hint}")
            )
    return strays


def _clean(name: str) -> str:
    return re.sub(r"[^A-Z0-9_]", "", name.upper().replace("-", "_"))


def _stem(name: str) -> str:
    return _PREFIX.sub("", name)


def check_key_is_there(flags: Sequence[Typed], environ: Mapping[str, str]) -> None:
    """Recognises an API key that was meant and did not arrive, which would leave the server open.

    Checks the flags or, with none, the variable. With neither, a key may be under another name.
    """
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
