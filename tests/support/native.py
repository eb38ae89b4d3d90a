"""The native engine on the emulator, in the contract suite's shape."""

import gc
from contextlib import contextmanager
from unittest import mock

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.neuron import compile_workers
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.loading import load_native
from shard.backends.shortlists import Ask, Shortlists
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig

# Buckets this small give a tiny model several blocks and trunks, and cut most forwards into several calls.
SHAPE = {
    "max_batch_size": 4,
    "max_input_tokens": 32,
    "max_total_tokens": 64,
    "prompt_buckets": (4, 12),
    "decode_buckets": (16, 64),
    "block_size": 4,
    "speculate": 3,
}
FEWEST_GRAPHS = {"prompt_buckets": (12,), "decode_buckets": (64,)}
PLAIN_GRAPHS = {**FEWEST_GRAPHS, "few_graphs": True, "shortlist": False}  # two trunks, and the plain head
DEFAULT_GRAPHS = {"prompt_buckets": None, "decode_buckets": None, "block_size": 0}


def settings(model_dir, **fields):
    """A config, and the model's spec."""
    engine = {"backend": "neuron", "neuron_engine": "native", "emulate": True}
    return ShardConfig(str(model_dir), **{**engine, **SHAPE, **fields}), ModelSpec.read(model_dir)


def load(model_dir, head=None, **fields):
    """Compiles without forking, which would take longer than the rest of a test."""
    with mock.patch.object(compile_workers, "compile_all", _compile_here):
        return load_native(*settings(model_dir, **fields), head)


def _compile_here(jobs, workers):
    return ((name, compile_workers.Outcome(job.compile(), 0.0)) for name, job in jobs.items())


def firsts(backend, *tokens):
    """With their tables: steps that give each slot in turn its first token."""
    steps = [ForwardSpan(slot, 0, [token], is_step=True) for slot, token in enumerate(tokens)]
    return BySlot(backend).placed(steps)


def lists(backend):
    """Whether a step takes the shortlist head."""
    return isinstance(backend.step(firsts(backend, 1), [Ask(1)]), Shortlists)


@contextmanager
def recording():
    """Gives a list that the block fills with the shape and the feeds of each graph that runs."""
    runs, run = [], Device.run

    def recorded(device, shape, feeds, *arguments, **options):
        runs.append((shape, feeds))
        return run(device, shape, feeds, *arguments, **options)

    with mock.patch.object(Device, "run", recorded):
        yield runs


@contextmanager
def no_collection():
    """So that only what the block itself lets go of is freed in it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def exercise(driver):
    """Run every kind of graph, past any tiny model's window, and compare each row with transformers'."""
    drafts = driver.backend.capabilities.max_drafts
    driver.forward(driver.piece(1, 30, wanted=30))
    driver.forward(driver.piece(3, 5))
    driver.share(1, 0, 21)
    driver.forward(driver.piece(0, 3))
    driver.forward(driver.step(3), driver.step(1), driver.piece(2, 9))
    driver.forward(driver.step(0, drafts), driver.step(1, drafts // 2))
    driver.forward(driver.step(0), driver.step(1), driver.step(3))
    driver.verify()
