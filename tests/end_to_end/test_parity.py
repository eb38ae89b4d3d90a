"""Through gRPC and in float32, every back end gives transformers' greedy tokens and logprobs."""

from collections import defaultdict

import numpy as np
import pytest

from shard.text import Vocabulary
from shard.types import Request
from shard.wire.client import ShardClient
from tests.support.models import GPT2, SMOLLM2, assert_greedy, oracle, real_model
from tests.support.neuron import LIBRARIES
from tests.support.shards import neuron_shard, running_shard

pytestmark = pytest.mark.slow

SHAPE = {"max_batch_size": 3, "max_input_tokens": 32, "max_total_tokens": 64}
# Prompt, new tokens, the step at which it joins, and the step at which it is cancelled.
SCHEDULE = [
    ("The capital of France is", 12, 0, None),
    ("Once upon a time there was a little model that", 20, 1, 5),
    ("A", 3, 1, None),
    ("Paris lies on the Seine, and", 20, 6, 7),
    ("A shard turns tokens into", 7, 6, None),
    ("Déjà vu 🙂", 6, 8, None),
]


def play(client, **fields):
    """Runs the schedule as a router would. Returns each request's generations."""
    received, batches, tick = defaultdict(list), [], 0

    def note(step):
        for generation in step.generations:
            received[generation.request_id].append(generation)
        return [step.batch] if step.batch else []

    while batches or tick <= SCHEDULE[-1][2]:
        cancelled = {number for number, (*_, at) in enumerate(SCHEDULE) if at == tick}
        batches = [client.filter(batch.id, set(batch.request_ids) - cancelled) for batch in batches]
        joining = [
            Request(number, prompt, count, ignore_eos_token=True, **fields)
            for number, (prompt, count, at, _) in enumerate(SCHEDULE)
            if at == tick
        ]
        if joining:
            batches += note(client.prefill(tick, joining))
        batches, tick = note(client.decode(batches)), tick + 1
    return received


def assert_like_transformers(socket_path, folder, prefill_logprobs=False):
    with ShardClient(socket_path) as client:
        received = play(client, prefill_logprobs=prefill_logprobs)
    vocabulary = Vocabulary.load(folder)
    for number, (text, count, _, cancelled_at) in enumerate(SCHEDULE):
        prompt, generations = vocabulary.encode(text), received[number]
        assert len(generations) == count if cancelled_at is None else 0 < len(generations) < count
        assert_greedy(folder, prompt, [generation.token[:2] for generation in generations])
        if prefill_logprobs:
            expected = oracle(folder).logprobs(prompt)[np.arange(len(prompt) - 1), prompt[1:]]
            scored = [token.logprob for token in generations[0].prefill_tokens]
            np.testing.assert_allclose(scored, [np.nan, *expected], atol=1e-3)


@pytest.mark.parametrize(("model", "lookahead"), [(SMOLLM2, False), (GPT2, True)])
def test_real_models_on_the_cpu(model, lookahead):
    folder = real_model(model)
    with running_shard(folder, **SHAPE, lookahead=lookahead) as socket_path:
        assert_like_transformers(socket_path, folder, prefill_logprobs=True)


def test_smollm2_on_the_emulator():
    folder = real_model(SMOLLM2)
    with neuron_shard("emulated", folder, **SHAPE, lookahead=True) as socket_path:
        assert_like_transformers(socket_path, folder)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "gpt2"])
def test_tiny_models_on_neuron(tiny_model, family, cores, library):
    folder = tiny_model(family)
    with neuron_shard(library, folder, **SHAPE, num_cores=cores, lookahead=cores == 2) as socket_path:
        assert_like_transformers(socket_path, folder)


@pytest.mark.parametrize("library", LIBRARIES)
def test_prompt_logprobs_on_neuron(tiny_model, library):
    with neuron_shard(library, tiny_model(), **SHAPE, enable_prefill_logprobs=True) as socket_path:
        assert_like_transformers(socket_path, tiny_model(), prefill_logprobs=True)
