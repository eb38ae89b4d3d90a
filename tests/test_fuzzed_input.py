"""Seeded noise for settings and manifests, in a process with little memory and time.

Run as a program, this is the fuzzer: it ends with a traceback at any error but a SetupError.
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

MEMORY, CPU_SECONDS, ROUNDS = 1 << 30, 30, 1500
PIECES = [
    *"\"'[]{},.:=*$~/\\-_ \n\0\ufeff\udcff\u0663",
    "0",
    "4",
    "000",
    "1e999",
    "nan",
    "null",
    "true",
    "https://",
]
VALUES = [
    None,
    True,
    -1,
    0,
    2,
    1.5,
    float("nan"),
    10**30,
    "",
    "x",
    "../x",
    "\ud800",
    [],
    [0],
    [[]],
    {},
    {"": {}},
]


def noise(rng):
    repeats = [1] * 30 + [20_000]
    return "".join(rng.choice(PIECES) * rng.choice(repeats) for _ in range(rng.randint(1, 5)))


def settings_trials(rng):
    from launcher.settings.resolve import resolve
    from launcher.settings.table import TABLE

    names = [name for row in TABLE for name in row.variables + row.fallbacks]
    while True:
        environ = {rng.choice(names): noise(rng), f"HF_{noise(rng)}": "1"}
        yield lambda environ=environ: resolve([], environ).options()


def spoilt(content, rng):
    if not (isinstance(content, dict) and content) or rng.random() < 0.1:
        return rng.choice([*VALUES, noise(rng)])
    key = rng.choice(list(content))
    rest = {name: value for name, value in content.items() if name != key}
    return rest | rng.choice([{}, {noise(rng): content[key]}, *[{key: spoilt(content[key], rng)}] * 4])


def manifest_trials(rng):
    from shard.artifact.manifest import Manifest

    samples = sorted(Path(__file__).with_name("artifact").glob("manifest-v*.json"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "manifest")
        while True:
            text = json.dumps(spoilt(json.loads(rng.choice(samples).read_text()), rng))
            if rng.random() < 0.1:
                depth = rng.choice([100, 900, 20_000])
                text = text.replace("true", rng.choice(["[" * depth + "]" * depth, "9" * depth, noise(rng)]))
            path.write_text(text, errors="surrogateescape")
            yield lambda: Manifest.read(path)


def fuzz(name):
    from shard.types import SetupError

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    trials, outcomes = globals()[f"{name}_trials"](random.Random(0)), Counter()
    for _ in range(ROUNDS):
        try:
            next(trials)()
            outcomes["taken"] += 1
        except SetupError:
            outcomes["refused"] += 1
    trials.close()
    print(json.dumps(outcomes))


@pytest.mark.parametrize("name", ["settings", "manifest"])
def test_noise_is_taken_or_refused_within_the_caps(name):
    command = [sys.executable, "-m", "tests.test_fuzzed_input", name]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-2000:]
    outcomes = json.loads(done.stdout)
    assert min(outcomes["taken"], outcomes["refused"]) > ROUNDS / 50


if __name__ == "__main__":
    fuzz(sys.argv[1])
