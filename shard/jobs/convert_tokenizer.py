"""`python -m shard.jobs.convert_tokenizer FOLDER OUT TRUST`: make a tokenizer.json from older files."""

import importlib
import re
from pathlib import Path

import sentencepiece
from transformers import AutoTokenizer

from shard.jobs.frame import run_job
from shard.system.files import read_optional_json, some
from shard.types import SetupError

# How the names start of families that transformers 4.47 lacks, and older ones with the same tokenizer class.
_SAME_TOKENIZER = {"qwen": "qwen2", "gemma": "gemma", "mistral3": "mistral"}
# The methods through which a tokenizer's own class can do what no tokenizer.json says.
_TEXT_METHODS = re.compile(
    r"__call__|_?(batch_)?(encode|decode)(_plus)?|_?tokenize|prepare_for_tokenization|apply_chat_template"
    r"|_convert_encoding|convert_tokens_to_string"
)
_PLAIN_FILE = "if a tokenizer.json does the same as that class, remove auto_map from tokenizer_config.json."


def convert_tokenizer(folder: str, out: str, trust: str) -> None:
    fix = (
        "check that its files are whole, and pass --trust-remote-code if it has its own code. "
        "Or add a tokenizer.json to the model's folder."
    )
    _lend_sentencepiece_a_schema()
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust == "True", **_kin(Path(folder))
        )
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise SetupError(f"The tokenizer is there, but transformers cannot read it: {cause}", fix) from error
    own = [each for each in type(tokenizer).__mro__ if each.__module__.startswith("transformers_modules.")]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # transformers 5 answers files that are not its class's own with an empty tokenizer.
    if backend is None or backend.get_vocab_size() <= len(tokenizer.added_tokens_decoder):
        fix = _PLAIN_FILE if own else fix
        raise SetupError(f"The tokenizer is there, but {type(tokenizer).__name__} cannot convert it", fix)
    if methods := [name for each in own for name in vars(each) if _TEXT_METHODS.fullmatch(name)]:
        raise SetupError(
            f"The tokenizer's class {type(tokenizer).__name__} has its own {some(methods)}, and a server "
            "runs only what a tokenizer.json can say",
            _PLAIN_FILE,
        )
    backend.save(str(Path(out) / "tokenizer.json"))


def _kin(folder: Path) -> dict[str, str]:
    """Where no file names the tokenizer's class, transformers looks it up by the model's family."""
    family = str(read_optional_json(folder / "config.json").get("model_type"))
    older = next((kin for start, kin in _SAME_TOKENIZER.items() if family.startswith(start)), None)
    named = read_optional_json(folder / "tokenizer_config.json").get("tokenizer_class")
    if named == "Qwen3_5Tokenizer":  # it differs only in its word pattern, which is set afterwards
        return {"tokenizer_type": "qwen2"}
    return {"tokenizer_type": older} if older and not named else {}


def _lend_sentencepiece_a_schema() -> None:
    """Its own needs a newer protobuf than the Neuron image has. transformers 4 carries one that does not."""
    name = "sentencepiece_model_pb2"
    try:
        importlib.import_module(f"sentencepiece.{name}")
    except ImportError:
        setattr(sentencepiece, name, importlib.import_module(f"transformers.utils.{name}"))


if __name__ == "__main__":
    run_job(convert_tokenizer)
