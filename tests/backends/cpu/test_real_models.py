import pytest
import torch
from tokenizers import Tokenizer

from shard.backends.base import Span
from shard.backends.by_slot import BySlot
from tests.support.backends import five_methods
from tests.support.cpu import cpu_backend
from tests.support.models import GPT2, SMOLLM2, oracle, real_model

pytestmark = pytest.mark.slow

PROMPTS = (
    "The capital of France is",
    "Once upon a time, in a village at the foot of a mountain that nobody had ever climbed, there lived "
    "an old woman who kept bees and",
    "def fibonacci(n):",
    "Hi",
)
JOINS = {0: (0, 2), 1: (1, 0), 3: (2, 3), 5: (3, 2)}  # step -> prompt, slot; the last cancels the first


def generate_staggered(backend, folder):
    """For each prompt: its tokens with their greedy continuation, and the logits that chose each new one."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    requests, running = [], {}
    backend = BySlot(backend) if backend.capabilities.appends else backend

    def accept(slots, logits):
        for slot, row in zip(slots, torch.from_numpy(logits), strict=True):
            running[slot][0].append(int(row.argmax()))
            running[slot][1].append(row)

    for step in range(9):
        if step in JOINS:
            prompt, slot = JOINS[step]
            backend.release(slot)
            running[slot] = (tokenizer.encode(PROMPTS[prompt]).ids, [])
            requests.append(running[slot])
            accept([slot], five_methods(backend).prefill([Span(slot, 0, list(running[slot][0]))]))
        spans = [Span(slot, len(tokens) - 1, tokens[-1:]) for slot, (tokens, _) in running.items()]
        accept(running, five_methods(backend).decode(spans))
    return [(tokens, torch.stack(rows)) for tokens, rows in requests]


def logprobs_beside_the_oracle(model_id, dtype):
    folder = real_model(model_id)
    ours, expected = [], []
    for tokens, logits in generate_staggered(cpu_backend(folder, dtype=dtype), folder):
        ours.append(logits.log_softmax(-1))
        expected.append(torch.from_numpy(oracle(folder).logprobs(tokens[:-1])[-len(logits) :]))
    return torch.cat(ours), torch.cat(expected)


@pytest.mark.parametrize("model_id", [SMOLLM2, GPT2])
def test_float32_matches_transformers_under_joins_and_cancellations(model_id):
    ours, expected = logprobs_beside_the_oracle(model_id, "float32")
    assert torch.equal(ours.argmax(-1), expected.argmax(-1))
    assert (ours - expected).abs().max() < 1e-3


def test_bfloat16_keeps_the_distribution():
    ours, expected = logprobs_beside_the_oracle(SMOLLM2, "bfloat16")
    divergence = (expected.exp() * (expected - ours)).sum(-1)
    assert divergence.mean() < 5e-3
