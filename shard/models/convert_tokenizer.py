"""`python -m shard.models.convert_tokenizer FOLDER OUT TRUST`: make a tokenizer.json from older files."""

from pathlib import Path

from transformers import AutoTokenizer

from shard.models.job import run_job
from shard.types import SetupError


def convert_tokenizer(folder: str, out: str, trust: str) -> None:
    fix = (
        "check that its files are whole, and pass --trust-remote-code if it has its own code. "
        "Or add a tokenizer.json to the model's folder."
    )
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


if __name__ == "__main__":
    run_job(convert_tokenizer)
