"""`python -m shard.jobs.convert_tokenizer FOLDER OUT TRUST`: make a tokenizer.json from older files."""

import importlib
from pathlib import Path

import sentencepiece
from transformers import AutoTokenizer

from shard.jobs.frame import run_job
from shard.types import SetupError


def convert_tokenizer(folder: str, out: str, trust: str) -> None:
    fix = (
        "check that its files are whole, and pass --trust-remote-code if it has its own code. "
        "Or add a tokenizer.json to the model's folder."
    )
    _lend_sentencepiece_a_schema()
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust == "True")
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise SetupError(f"The tokenizer is there, but transformers cannot read it: {cause}", fix) from error
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # transformers 5 answers files that are not its class's own with an empty tokenizer.
    if backend is None or backend.get_vocab_size() <= len(tokenizer.added_tokens_decoder):
        raise SetupError(f"The tokenizer is there, but {type(tokenizer).__name__} cannot convert it", fix)
    backend.save(str(Path(out) / "tokenizer.json"))


def _lend_sentencepiece_a_schema() -> None:
    """Its own needs a newer protobuf than the Neuron image has. transformers 4 carries one that does not."""
    name = "sentencepiece_model_pb2"
    try:
        importlib.import_module(f"sentencepiece.{name}")
    except ImportError:
        setattr(sentencepiece, name, importlib.import_module(f"transformers.utils.{name}"))


if __name__ == "__main__":
    run_job(convert_tokenizer)
