"""`python -m shard.jobs.convert RECIPE OUT`: rewrite weights as safetensors, a shard at a time.

RECIPE is a JSON file that maps each source file to {its name for a tensor: the name to write}.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from shard.checkpoint.reader import load_pickle
from shard.jobs.frame import run_job
from shard.system.files import read_json
from shard.system.progress import report

SHARD_BYTES = 1 << 30


def convert(recipe: str, out: str) -> None:
    shard: dict[str, torch.Tensor] = {}
    files = read_json(Path(recipe))
    written, done, total = 0, 0, sum(map(len, files.values()))
    for path, names in files.items():
        for name, tensor in _read(Path(path), names):
            # A copy, since safetensors refuses tensors that share memory, as tied ones do.
            shard[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
            report(done := done + 1, total, "tensors")
            if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
                written += 1
                _write(shard, Path(out), written)
    if shard:
        _write(shard, Path(out), written + 1)


def _write(shard: dict[str, torch.Tensor], out: Path, number: int) -> None:
    save_file(shard, out / f"part-{number:05}.safetensors", metadata={"format": "pt"})
    shard.clear()


def _read(path: Path, names: dict[str, str]) -> Iterator[tuple[str, torch.Tensor]]:
    if path.suffix == ".safetensors":
        with safe_open(path, framework="pt") as file:
            yield from ((name, file.get_tensor(key)) for key, name in names.items())
        return
    content = load_pickle(path)
    yield from ((name, content[key] if key else content) for key, name in names.items())


if __name__ == "__main__":
    run_job(convert)
