"""The host's cost per decode step, in one thread and without gRPC: python -m tests.benchmarks.host_step

Contenders take turns, step by step, on the same stored logits of SmolLM2's chat answers.
"""

import argparse
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from loguru import logger

from launcher.bench.host import write_model
from launcher.bench.workload import Workload
from shard.backends.base import Capabilities
from shard.backends.costs import Costs
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.layout import Buckets
from shard.backends.simulated import SimulatedCores, load_simulated
from shard.config import ShardConfig
from shard.text import Vocabulary
from shard.wire import codec
from tests.benchmarks.tgi_generator import SCHEMA, TgiGenerator
from tests.support.models import SMOLLM2, real_model
from tests.support.shards import make_engine

BATCH, VOCAB_SIZE, LENGTH = 32, 128_256, 8192
SHAPE = {"max_batch_size": BATCH, "max_input_tokens": LENGTH, "max_total_tokens": LENGTH}
CLOCK = [time.perf_counter]
QUESTIONS = (
    "Why is the sky blue?",
    "Write a story about a fox.",
    "How do I bake bread?",
    "What is a hash table?",
)
SPEED_UPS = {"greedy": 5, "top-p": 8, "penalty": 12}  # the targets, for the native engine


def chat_logits():
    """Rows of real logits, widened to VOCAB_SIZE with draws from their own lower half."""
    from transformers import AutoModelForCausalLM

    folder, rng, rows = real_model(SMOLLM2), np.random.default_rng(0), []
    model, vocabulary = AutoModelForCausalLM.from_pretrained(folder).float(), Vocabulary.load(folder)
    for question in QUESTIONS:
        prompt = vocabulary.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        answer = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=48,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for (row,) in answer.logits:
            row = row.numpy()
            rows.append(np.concatenate([row, rng.choice(row[row < np.median(row)], VOCAB_SIZE - len(row))]))
    return np.stack(rows)


class Rows:
    """A back end that is handed its logits a row per request, as TGI's generator is."""

    capabilities = Capabilities(BATCH, LENGTH, LENGTH, VOCAB_SIZE, "float32", "stored", False)

    def offer(self, logits):
        self.logits = logits.copy()

    def decode(self, spans):
        return self.logits

    prefill = decode


class Adapter(ContinuousBackend):
    """The Neuron adapter, handed logits as transformers-neuronx lays them out: a column per request."""

    def __init__(self):
        super().__init__(self._answer, Rows.capabilities, Buckets((), ()))

    def offer(self, logits):
        self.logits = torch.from_numpy(np.ascontiguousarray(logits.T)).T

    def _answer(self, ids, cache_ids, slots):
        return self.logits[: len(ids)]


class Native:
    """The native engine's host code, over simulated cores whose own time is left out."""

    def __init__(self, model_dir, logits):
        config = ShardConfig(model_dir, **SHAPE, dtype="bfloat16", num_cores=8)
        self.device_seconds, run = 0.0, SimulatedCores.run

        def timed(*arguments):
            started = CLOCK[0]()
            outputs = run(*arguments)
            self.device_seconds += CLOCK[0]() - started
            return outputs

        with mock.patch.object(SimulatedCores, "run", timed):
            free = Costs(step=0, scale=0)
            self._backend = load_simulated(config, free, torch.from_numpy(logits), "shortlist")
        self.capabilities, self.forward, self.step = (
            self._backend.capabilities,
            self._backend.forward,
            self._backend.step,
        )
        self.release = self._backend.release

    def offer(self, logits):
        """The cores hold all the rows, and choose among them by each slot's token."""
        self.device_seconds = 0.0


class Ours:
    def __init__(self, model_dir, requests, logits, backend):
        self._engine, self.backend = make_engine(model_dir, lambda _: backend, **SHAPE)
        self.offer = backend.offer
        self.offer(logits)
        self._batch = self._engine.prefill(0, requests).batch

    def step(self):
        step, reply = self._engine.decode([self._batch]), SCHEMA["DecodeResponse"]()
        self._batch = step.batch
        codec.write_step(reply, step)
        return reply.SerializeToString()


def race(contenders, logits, steps):
    """Each contender's mean milliseconds per step, so that the rare fetch of a row counts."""
    rng, times = np.random.default_rng(1), {name: [] for name in contenders}
    for _ in range(steps):
        rows = logits[rng.choice(len(logits), BATCH, replace=False)]
        for name in rng.permutation(list(contenders)):
            contenders[name].offer(rows)
            started = CLOCK[0]()
            reply = contenders[name].step()
            simulating = contenders[name].backend.device_seconds if name == "native" else 0
            times[name].append(CLOCK[0]() - started - simulating)
            assert len(SCHEMA["DecodeResponse"].FromString(reply).generations) == BATCH
    return {name: 1000 * statistics.mean(sample) for name, sample in times.items()}


def show(label, ms, first, second, target):
    times = f"{first} {ms[first]:.2f} ms / {second} {ms[second]:.2f} ms"
    print(f"{label}: {times} = {ms[first] / ms[second]:.2f}, target {target}")


def requests_for(sampling):
    return [Workload(128, 2000, sampling).request(number) for number in range(BATCH)]


def against_tgi(folder, logits, steps):
    native = Native(folder, logits)
    for sampling, target in SPEED_UPS.items():
        start = folder, requests_for(sampling), logits[:BATCH]
        contenders = {
            "tgi": TgiGenerator(*start),
            "rows": Ours(*start, Rows()),
            "adapter": Ours(*start, Adapter()),
            "native": Ours(*start, native),
        }
        ms = race(contenders, logits, steps)
        for ours in ("rows", "adapter", "native"):
            show(sampling, ms, "tgi", ours, f">= {target}" if ours == "native" else "none")


def flat_against_peaked(folder, logits, steps):
    ms = race(
        {s: Ours(folder, requests_for(s), logits[:BATCH], Rows()) for s in ("flat", "top-p")}, logits, steps
    )
    show("flat logits", ms, "flat", "top-p", "<= 3")


def long_against_short(folder, logits, steps):
    """Prompts are drawn with Zipf's law, as words are, so a long one repeats some of its tokens."""
    vocabulary, contenders = Vocabulary.load(folder), {}
    ids, rng = range(256, VOCAB_SIZE), random.Random(0)
    for length in (128, 4096):
        requests = [
            replace(
                request,
                inputs=vocabulary.decode(
                    rng.choices(ids, [1 / rank for rank in range(1, len(ids) + 1)], k=length)
                ),
                truncate=0,
                stop_sequences=("\nUser:",),
                sampling=replace(request.sampling, frequency_penalty=0.3),
            )
            for request in requests_for("penalty")
        ]
        contenders[str(length)] = Ours(folder, requests, logits[:BATCH], Rows())
    ms = race(contenders, logits, steps)
    show("history", ms, "4096", "128", "<= 1.2")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--logits", type=Path, help="A .npy file that keeps the logits between runs.")
    parser.add_argument("--cpu-time", action="store_true", help="For a machine that has other work.")
    args = parser.parse_args()
    if args.cpu_time:
        CLOCK[0] = time.process_time
    logits = np.load(args.logits) if args.logits and args.logits.exists() else chat_logits()
    if args.logits:
        np.save(args.logits, logits)
    logger.remove()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), VOCAB_SIZE)
        for compare in (against_tgi, flat_against_peaked, long_against_short):
            compare(folder, logits, args.steps)


if __name__ == "__main__":
    main()
