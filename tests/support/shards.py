"""Real engines and servers inside the test's own process."""

import tempfile
import time
from contextlib import contextmanager

from shard.backends.load import load_backend
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.engine.admission import Admission
from shard.engine.device import Device
from shard.engine.engine import Engine
from shard.engine.scheduler import Features
from shard.server import start_server
from shard.text import Vocabulary
from tests.support.backends import ScriptedBackend
from tests.support.neuron import using

SMALL = {"max_batch_size": 4, "max_input_tokens": 128, "max_total_tokens": 256}
CHUNKED = {
    "prefill_chunk_tokens": 2
}  # as `serve` has it, and so short that even an idle shard cuts most prompts


def make_engine(model_dir, load=load_backend, **fields):
    """An engine and its back end, which `load(config)` makes."""
    config = ShardConfig(str(model_dir), **{**SMALL, **fields})
    device = Device()
    backend = device.submit("loading", lambda: load(config)).result()
    admission = Admission(config, backend.capabilities, Vocabulary.load(model_dir))
    features = Features.granted(config, backend.capabilities)
    return Engine(backend, device, admission, config.lookahead, features), backend


@contextmanager
def serving_engine(engine, **fields):
    with tempfile.TemporaryDirectory(prefix="shard") as folder:
        config = ShardConfig("", **{"socket_path": f"{folder}/socket-0", **fields})
        server = start_server(engine, config)
        try:
            yield config.socket_path
        finally:
            server.stop(None).wait()
            engine.device.close()


@contextmanager
def running_shard(model_dir, load=load_backend, **fields):
    """Yields the socket's path."""
    engine, _ = make_engine(model_dir, load, **fields)
    with serving_engine(engine, **fields) as socket_path:
        yield socket_path


@contextmanager
def neuron_shard(library, model_dir, **fields):
    """A shard on the emulated library or on its double."""
    with (
        using(library),
        running_shard(model_dir, backend="neuron", emulate=library == "emulated", **fields) as path,
    ):
        yield path


def scripted(model_dir, script):
    """A loader for a model that answers with `script`, then EOS.

    The script is text, a list of token ids, or a function from the prompt's text to either.
    """
    vocabulary = Vocabulary.load(model_dir)

    def tokens(prompt):
        answer = script(vocabulary.decode(prompt)) if callable(script) else script
        return vocabulary.encode(answer, False) if isinstance(answer, str) else answer

    vocab_size = ModelSpec.read(model_dir).outline.vocab_size
    return lambda config: ScriptedBackend(config, tokens, min(vocabulary.eos_ids), vocab_size)


def scripted_shard(model_dir, script, **fields):
    """It reuses nothing, so that the usage of a request is the same each time."""
    shape = {**CHUNKED, "prefix_caching": False, **fields}
    return running_shard(model_dir, scripted(model_dir, script), **shape)


def finish(shard, *steps):
    """Decode the steps' batches to their end, on an engine or a client. Returns id -> generations."""
    generations = [generation for step in steps for generation in step.generations]
    batches = [step.batch for step in steps if step.batch]
    while batches:
        step = shard.decode(batches)
        generations += step.generations
        batches = [step.batch] if step.batch else []
    by_request = {}
    for generation in generations:
        by_request.setdefault(generation.request_id, []).append(generation)
    return by_request


def run_alone(shard, request):
    return finish(shard, shard.prefill(10**9, [request]))[request.id]


def token_ids(generations):
    return [generation.token.id for generation in generations]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
