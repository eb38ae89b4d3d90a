"""Exports a tiny random model with each engine, which tries the SDK's library and compiler with no device.

The Neuron image's build runs it. Any flag but --engines is passed on to `neuron-shard export`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from shard.verify.tiny_model import write_tiny_model

ENGINES = ("library", "native")
# Two cores, so that the graphs hold collectives, and two slots, so that they batch.
SHAPE = ("--num-cores=2", "--max-batch-size=2", "--max-input-tokens=128", "--max-total-tokens=256")


def exports(engine: str, folder: Path, flags: list[str]) -> bool:
    command = [sys.executable, "-m", "launcher", "export", f"--neuron-engine={engine}", *SHAPE, *flags]
    paths = [f"--model-id={folder / 'model'}", f"--output={folder / engine}"]
    # A cache of its own, so that every graph is compiled and none stays in the image.
    env = {**os.environ, "NEURON_SHARD_CACHE": str(folder / "cache")}
    return subprocess.run([*command, *paths], env=env).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--engines", default=",".join(ENGINES), help="Separated by commas.")
    args, flags = parser.parse_known_args()
    engines = args.engines.lower().replace(",", " ").split()
    if not engines or not set(engines) <= set(ENGINES):
        parser.error(f"--engines takes one or more of {', '.join(ENGINES)}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tiny_model(folder / "model")
        failed = [engine for engine in dict.fromkeys(engines) if not exports(engine, folder, flags)]
    if failed:
        print(
            f"The export of a tiny model failed with: {', '.join(failed)}. The cause is above. To build an "
            "image for one engine alone, name that engine in the build argument CHECKED_ENGINES.",
            file=sys.stderr,
        )
        return 1
    print(f"A tiny model was exported with: {', '.join(engines)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
