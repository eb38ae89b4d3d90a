"""The CPU back end, through gRPC, against transformers and llama.cpp: `python -m tests.benchmarks.cpu`.

All three run SmolLM2 in bfloat16, greedily, in turn within each round. Ours gets prompts of uneven lengths in
scattered slots. The peers get prompts of the mean length, which is their best case, and llama.cpp neither
samples nor serves. Linux only.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from launcher.children import python_module
from shard.config import ShardConfig
from shard.models.cpu_support import thread_count
from shard.models.spec import ModelSpec
from shard.types import Request
from shard.wire.client import ShardClient
from tests.support.models import SMOLLM2, real_model
from tests.support.peers import PEERS

SLOTS, MEAN_PROMPT, PROMPT_SPREAD, STEPS = 32, 128, 63, 64
MAX_PROMPT = MEAN_PROMPT + PROMPT_SPREAD
SLOT_LENGTH = MAX_PROMPT + STEPS + 1
LLAMA_BENCH, GGUF = PEERS / "bin/llama-batched-bench", PEERS / "SmolLM2-135M-Instruct-bf16.gguf"
WORDS = ("the", "river", "runs", "to", "a", "quiet", "sea", "while", "old", "boats", "wait", "for", "wind")
TARGETS = {  # (phase, peer) -> the least ratio at each batch size
    ("decode", "transformers"): {1: 2.5, 8: 2.5, 32: 2.5},
    ("decode", "llama.cpp"): {1: 0.7, 8: 1.0, 32: 1.1},
    ("prefill", "llama.cpp"): {1: 1.2, 8: 1.2, 32: 1.2},
}
MEMORY_TARGET = 1.3


class Speed(NamedTuple):
    """Tokens a second, summed over the batch."""

    prefill: float
    decode: float


def timed(batch, prefill, decode):
    start = time.perf_counter()
    state = prefill()
    middle = time.perf_counter()
    for _ in range(STEPS):
        state = decode(state)
    return Speed(batch * MEAN_PROMPT / (middle - start), batch * STEPS / (time.perf_counter() - middle))


class Ours:
    def __init__(self, client):
        self.client = client
        self.random = random.Random(0)

    def __call__(self, batch):
        offsets = [self.random.randint(1, PROMPT_SPREAD) for _ in range(batch // 2)]
        lengths = [MEAN_PROMPT + offset for offset in [*offsets, *(-n for n in offsets), *[0] * (batch % 2)]]
        self.random.shuffle(lengths)
        # Placeholders take every slot but a random few.
        self.client.prefill(0, [self._request(SLOTS + index, 1) for index in range(SLOTS)])
        self.client.filter(0, self.random.sample(range(SLOTS, 2 * SLOTS), SLOTS - batch))
        return self.run(lengths)

    def run(self, lengths):
        requests = [self._request(index, length) for index, length in enumerate(lengths)]

        def decode(step):
            step = self.client.decode([step.batch])
            assert len(step.generations) == len(requests)
            return step

        speed = timed(len(requests), lambda: self.client.prefill(1, requests), decode)
        self.client.clear(None)
        return speed

    def _request(self, request_id, length):
        text = " ".join(self.random.choices(WORDS, k=length))  # a word is at least a token
        return Request(request_id, text, STEPS + 1, truncate=length, ignore_eos_token=True)


class Transformers:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder).to(torch.bfloat16).eval()

    @torch.inference_mode()
    def __call__(self, batch):
        def step(state):
            tokens, cache = state
            output = self.model.model(tokens, past_key_values=cache, use_cache=True)
            return self.model.lm_head(output.last_hidden_state[:, -1:]).argmax(-1), output.past_key_values

        prompts = torch.randint(self.model.config.vocab_size, (batch, MEAN_PROMPT))
        return timed(batch, lambda: step((prompts, None)), step)


def llama_cpp(batch):
    threads = torch.get_num_threads()
    shape = (
        f"-c {batch * SLOT_LENGTH} -npp {MEAN_PROMPT} -ntg {STEPS} -npl {batch} -t {threads} -tb {threads}"
    )
    command = [LLAMA_BENCH, "-m", GGUF, *shape.split(), "-fa", "on", "--output-format", "jsonl"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return Speed(result["speed_pp"], result["speed_tg"])


@contextmanager
def shard_process(folder, lookahead):
    with tempfile.TemporaryDirectory() as scratch:
        config = ShardConfig(
            str(folder),
            max_batch_size=SLOTS,
            max_input_tokens=MAX_PROMPT,
            max_total_tokens=SLOT_LENGTH,
            dtype="bfloat16",
            socket_path=f"{scratch}/shard",
            lookahead=lookahead,
        )
        environment = {**os.environ, "LOG_LEVEL": "WARNING", "OMP_NUM_THREADS": str(torch.get_num_threads())}
        with subprocess.Popen(python_module("shard", config.to_json()), env=environment) as process:
            try:
                deadline = time.monotonic() + 120
                while not os.path.exists(config.socket_path):
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit("The shard did not start.")
                    time.sleep(0.1)
                time.sleep(0.5)  # it binds just before it listens
                with ShardClient(config.socket_path) as client:
                    yield process.pid, client
            finally:
                process.terminate()


def peak_bytes(status):
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measure(engines, batches, rounds):
    """(engine, batch) -> a Speed for each round."""
    for engine in engines.values():
        engine(1)  # first calls are slow
    speeds = {(name, batch): [] for batch in batches for name in engines}
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}, load average {os.getloadavg()[0]:.1f}", file=sys.stderr)
        for name, batch in speeds:
            speeds[name, batch].append(engines[name](batch))
    return speeds


def report_speeds(speeds):
    print("\n| Phase | Batch | Engine | Tokens/s | Max / min | Ours / this (range) | Target |")
    print("|---" * 7 + "|")
    for phase in Speed._fields:
        rates = {key: [getattr(speed, phase) for speed in runs] for key, runs in speeds.items()}
        for (name, batch), values in rates.items():
            ratios = [ours / theirs for ours, theirs in zip(rates["ours", batch], values, strict=True)]
            ratio = "" if name == "ours" else f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            target = TARGETS.get((phase, name), {}).get(batch)
            verdict = f"{target}: {'met' if median(ratios) >= target else 'MISSED'}" if target else ""
            cells = (
                phase,
                batch,
                name,
                round(median(values)),
                f"{max(values) / min(values):.2f}",
                ratio,
                verdict,
            )
            print("| " + " | ".join(map(str, cells)) + " |")


def report_memory(folder, peaks):
    probe = "import torch; print(open('/proc/self/status').read())"
    idle = peak_bytes(subprocess.check_output([sys.executable, "-c", probe], text=True))
    spec = ModelSpec.read(folder)
    weights = (folder / "model.safetensors").stat().st_size  # stored in bfloat16
    cache = SLOTS * SLOT_LENGTH * spec.num_layers * 2 * spec.num_kv_heads * spec.head_dim * 2
    print(
        f"\nWeights {weights >> 20} MiB, KV cache {cache >> 20} MiB, an idle torch process {idle >> 20} MiB\n"
    )
    print("| Peak resident memory | MiB above idle | / (weights + KV cache) | Target |\n" + "|---" * 4 + "|")
    for moment, peak in peaks.items():
        ratio = (peak - idle) / (weights + cache)
        verdict = "met" if ratio <= MEMORY_TARGET else "MISSED"
        print(f"| {moment} | {(peak - idle) >> 20} | {ratio:.2f} | {MEMORY_TARGET}: {verdict} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[1, 8, 32], metavar="N", choices=range(1, SLOTS + 1)
    )
    parser.add_argument("--threads", type=int, default=thread_count(torch.get_num_threads()))
    parser.add_argument("--lookahead", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    folder = real_model(SMOLLM2)
    print(f"torch {torch.__version__}, {args.threads} threads, lookahead {'on' if args.lookahead else 'off'}")

    peers = {"transformers": Transformers(folder)}
    if absent := [path for path in (LLAMA_BENCH, GGUF) if not path.exists()]:
        print(f"Skipping llama.cpp: needs {absent[0].relative_to(PEERS)} under NEURON_SHARD_PEERS")
    else:
        peers["llama.cpp"] = llama_cpp
    with shard_process(folder, args.lookahead) as (pid, client):
        status = Path(f"/proc/{pid}/status")
        peaks = {"while loading": peak_bytes(status.read_text())}
        ours = Ours(client)
        speeds = measure({"ours": ours, **peers}, args.batches, args.rounds)
        ours.run([MAX_PROMPT] * SLOTS)
        peaks["with every slot full"] = peak_bytes(status.read_text())
    report_speeds(speeds)
    report_memory(folder, peaks)


if __name__ == "__main__":
    main()
