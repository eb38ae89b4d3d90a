"""Conversations of several turns over one system prompt. Each turn carries the server's earlier answers."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.bench.load import Level, Timing, run_clients
from launcher.bench.targets import Endpoint
from launcher.bench.workload import SAMPLINGS, WORDS, Workload
from shard.types import Request

_SPREAD = 0.75  # a length lies evenly within this share of its mean, on either side


@dataclass(frozen=True)
class ChatWorkload:
    """Prompts are counted in words, each of which is one token in most tokenizers."""

    prompt_tokens: int = Workload.prompt_tokens  # of a question, on average
    new_tokens: int = Workload.new_tokens  # of an answer, on average
    sampling: str = Workload.sampling
    system_tokens: int = 512
    turns: int = 4

    @property
    def longest(self) -> Workload:
        """The last turn of a conversation in which every question and answer is as long as can be."""
        question, answer = _lengths(self.prompt_tokens)[-1], _lengths(self.new_tokens)[-1]
        return Workload(self.system_tokens + self.turns * (question + answer) - answer, answer, self.sampling)

    def system_prompt(self, number: int) -> str:
        return " ".join(random.Random(f"system {number}").choices(WORDS, k=self.system_tokens))

    def converse(self, target: Endpoint, system_prompt: str, number: int) -> Iterator[Timing]:
        """The questions and the answers' lengths depend only on `number`."""
        chance, text = random.Random(f"conversation {number}"), system_prompt
        for turn in range(self.turns):
            question = chance.choices(WORDS, k=chance.choice(_lengths(self.prompt_tokens)))
            text += f"\nUser: {' '.join(question)}\nAssistant:"
            seed = number * self.turns + turn
            request = Request(
                id=seed,
                inputs=text,
                max_new_tokens=chance.choice(_lengths(self.new_tokens)),
                sampling=replace(SAMPLINGS[self.sampling], seed=seed),
                ignore_eos_token=True,
            )
            sent = time.perf_counter()
            answer = target.answer(request)
            text += answer.text
            yield sent, answer.times


def run_chat_level(
    target: Endpoint, workload: ChatWorkload, concurrency: int, rounds: int, first_number: int = 0
) -> Level:
    """Each client holds `rounds` conversations. The system prompt is new with each `first_number`."""
    system_prompt = workload.system_prompt(first_number)
    numbers = range(first_number, first_number + concurrency * rounds)

    def client(first: int) -> Iterator[Timing]:
        for number in numbers[first::concurrency]:
            yield from workload.converse(target, system_prompt, number)

    return run_clients([client(first) for first in range(concurrency)])


def _lengths(mean: int) -> range:
    spread = int(mean * _SPREAD)
    return range(mean - spread, mean + spread + 1)
