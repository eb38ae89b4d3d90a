"""The engines that the CPU benchmark compares. Calling one with a batch size times one run of SmolLM2."""

import inspect
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from launcher.process.children import python_module
from shard.config import ShardConfig
from shard.types import Request
from shard.wire.client import ShardClient
from tests.support.peers import PEERS

SLOTS, MEAN_PROMPT, PROMPT_SPREAD, STEPS = 32, 128, 63, 32
MAX_PROMPT = MEAN_PROMPT + PROMPT_SPREAD
SLOT_LENGTH = MAX_PROMPT + STEPS + 1  # a whole number of blocks
WORDS = ("the", "river", "runs", "to", "a", "quiet", "sea", "while", "old", "boats", "wait", "for", "wind")


class Speed(NamedTuple):
    """Tokens a second, summed over the batch."""

    decode: float
    prefill: float | None


def peak_bytes(status):
    """From the text of a process's status file."""
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


class Ours:
    """A shard in its own process, given prompts of uneven lengths."""

    def __init__(self, client, pid):
        self.client = client
        self.random = random.Random(0)
        self.status = Path(f"/proc/{pid}/status")

    def __call__(self, batch):
        offsets = [self.random.randint(1, PROMPT_SPREAD) for _ in range(batch // 2)]
        lengths = [MEAN_PROMPT + offset for offset in [*offsets, *(-n for n in offsets), *[0] * (batch % 2)]]
        self.random.shuffle(lengths)
        return self._run(lengths)

    def peak_with(self, requests):
        if requests:
            self._run([MAX_PROMPT] * requests)
        return peak_bytes(self.status.read_text())

    def _run(self, lengths):
        requests = [self._request(index, length) for index, length in enumerate(lengths)]
        start = time.perf_counter()
        step = self.client.prefill(1, requests)
        middle = time.perf_counter()
        for _ in range(STEPS):
            step = self.client.decode([step.batch])
            assert len(step.generations) == len(requests)
        end = time.perf_counter()
        self.client.clear(None)
        return Speed(len(lengths) * STEPS / (end - middle), sum(lengths) / (middle - start))

    def _request(self, request_id, length):
        text = " ".join(self.random.choices(WORDS, k=length))  # a word is at least a token
        return Request(request_id, text, STEPS + 1, truncate=length, ignore_eos_token=True)


@contextmanager
def our_shard(folder, dtype, lookahead):
    with tempfile.TemporaryDirectory() as scratch:
        config = ShardConfig(
            str(folder),
            max_batch_size=SLOTS,
            max_input_tokens=MAX_PROMPT,
            max_total_tokens=SLOT_LENGTH,
            dtype=dtype,
            socket_path=f"{scratch}/shard",
            lookahead=lookahead,
        )
        environment = {**os.environ, "LOG_LEVEL": "WARNING", "OMP_NUM_THREADS": str(torch.get_num_threads())}
        with subprocess.Popen(python_module("shard", config.to_json()), env=environment) as process:
            try:
                deadline = time.monotonic() + 300
                while not os.path.exists(config.socket_path):
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit("The shard did not start.")
                    time.sleep(0.1)
                time.sleep(0.5)  # it binds just before it listens
                with ShardClient(config.socket_path) as client:
                    yield Ours(client, process.pid)
            finally:
                process.terminate()


class Transformers:
    """Decode only, a few steps around the others' mean position: emulated bfloat16 takes a second a step."""

    steps = 6

    def __init__(self, folder, dtype):
        self.model = AutoModelForCausalLM.from_pretrained(folder).to(getattr(torch, dtype)).eval()
        arguments = inspect.signature(self.model.forward).parameters
        self.cache_name = "cache" if "cache" in arguments else "past_key_values"  # by version

    @torch.inference_mode()
    def __call__(self, batch):
        config = self.model.config
        tokens = torch.randint(config.vocab_size, (batch, 1))
        cache = self.model(tokens, use_cache=True)[self.cache_name]
        history = MEAN_PROMPT + (STEPS - self.steps) // 2 - 1
        shape = (batch, config.num_key_value_heads, history, config.hidden_size // config.num_attention_heads)
        filler = torch.randn(shape).to(self.model.dtype)
        for layer in range(config.num_hidden_layers):
            cache.update(filler, filler, layer)
        start = time.perf_counter()
        for _ in range(self.steps):
            tokens = self.model(tokens, use_cache=True, **{self.cache_name: cache}).logits.argmax(-1)
        return Speed(batch * self.steps / (time.perf_counter() - start), None)


class LlamaCpp:
    """llama-batched-bench, which neither samples nor serves, on prompts of equal length."""

    def __init__(self, dtype):
        short_name = dtype.replace("float", "f")
        self.files = (PEERS / "bin/llama-batched-bench", PEERS / f"SmolLM2-135M-Instruct-{short_name}.gguf")

    def __call__(self, batch):
        """With flash attention or without, whichever is quicker."""
        return Speed(*map(max, *(self._run(batch, flash) for flash in ("on", "off"))))

    def _run(self, batch, flash):
        program, model = self.files
        threads = torch.get_num_threads()
        shape = f"-c {batch * SLOT_LENGTH} -npp {MEAN_PROMPT} -ntg {STEPS} -npl {batch}"
        options = f"{shape} -t {threads} -tb {threads} -fa {flash} --offline --output-format jsonl"
        command = [program, "-m", model, *options.split()]
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
        result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        return Speed(result["speed_tg"], result["speed_pp"])
