"""SmolLM2 on the CPU at batch 1, with and without --speculate: python -m tests.benchmarks.speculation

Two shards take turns at each prompt, which they answer greedily. Tokens/s leaves out the prompt's time.
"""

import argparse
import statistics
from contextlib import ExitStack

from launcher.bench.targets import shard_target
from launcher.bench.workload import Workload
from shard.types import Request
from shard.wire.client import ShardClient
from tests.support.models import SMOLLM2
from tests.support.servers import serving

FLAGS = "--model-id", SMOLLM2, "--router", "none", "--max-batch-size", 1, "--max-total-tokens", 1024
NEW_TOKENS = 96

NOTICE = (
    "The library will close at six on Friday, because the heating is being repaired. Readers who have "
    "reserved a book can collect it from the front desk until noon on Saturday. We are sorry for the "
    "trouble, and we expect to open as usual on Monday morning."
)
LETTER = (
    "Dear Mr Olsen, thank you for you're letter of 3 May. We has received the parcel and the goods is in "
    "good order. Our accountant will sends the payment next week, and I will write again when it have left."
)
FUNCTION = """def total_price(items, tax):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    return round(total * (1 + tax), 2)"""
RECORD = (
    '{"name": "Harbour Cafe", "city": "Bergen", "open": true, "tables": 14, "menu": ["soup", "bread", "tea"]}'
)
PROMPTS = {
    "copied or edited": [
        f"Repeat this text exactly:\n\n{NOTICE}",
        f"Rewrite this text with Thursday in place of Friday:\n\n{NOTICE}",
        f"Correct the grammar of this letter:\n\n{LETTER}",
        f"Rename the function to order_total, and show the whole code:\n\n```python\n{FUNCTION}\n```",
        f"Add a docstring to this function:\n\n```python\n{FUNCTION}\n```",
        f"Change the number of tables to 16 in this JSON:\n\n{RECORD}",
    ],
    "ordinary chat": [
        "Why is the sky blue?",
        "Give me some advice for a first job interview.",
        "Write a short story about a lighthouse keeper.",
        "What should I see on a weekend in Rome?",
        "Explain how a bank makes money.",
        "I cannot sleep at night. What can I do?",
    ],
}


def request_for(prompt):
    chat = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    return Request(0, chat, NEW_TOKENS)


def accepted_drafts(target):
    with ShardClient(target.description["socket"]) as client:
        return client.stats().accepted_tokens


def compare(speculating, plain, prompts):
    """Tokens a step, tokens/s with and without speculation, and how many answers were the same."""
    accepted = accepted_drafts(speculating)
    pairs = [[target.answer(request_for(prompt)) for target in (speculating, plain)] for prompt in prompts]
    accepted = accepted_drafts(speculating) - accepted
    tokens = [sum(len(each.times) - 1 for each in answers) for answers in zip(*pairs, strict=True)]
    seconds = [
        sum(each.times[-1] - each.times[0] for each in answers) for answers in zip(*pairs, strict=True)
    ]
    same = sum(ours.text == usual.text for ours, usual in pairs)
    return tokens[0] / (tokens[0] - accepted), tokens[0] / seconds[0], tokens[1] / seconds[1], same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speculate", type=int, default=7)
    args = parser.parse_args()
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(*FLAGS, "--speculate", n)) for n in (args.speculate, 0)]
        targets = [stack.enter_context(shard_target(each.socket_path, Workload())) for each in servers]
        for kind, prompts in PROMPTS.items():
            rounds = [compare(*targets, prompts) for _ in range(args.rounds)]
            a_step, rate, plain_rate, same = map(statistics.median, zip(*rounds, strict=True))
            ratios = " ".join(sorted(f"{ours / usual:.2f}" for _, ours, usual, _ in rounds))
            print(
                f"{kind}: {a_step:.2f} tokens a step; {rate:.0f} tokens/s with, {plain_rate:.0f} without; "
                f"ratios {ratios}; {same:.0f} of {len(prompts)} answers are the same",
                flush=True,
            )


if __name__ == "__main__":
    main()
