"""The requests that a benchmark sends. They are seeded, so that two users' figures compare."""

import random
from dataclasses import dataclass, replace

from shard.types import Request, Sampling

SAMPLINGS = {
    "greedy": Sampling(),
    "top-p": Sampling(temperature=0.7, top_p=0.9),
    "penalty": Sampling(temperature=0.7, top_k=50, top_p=0.9, repetition_penalty=1.1),
    "flat": Sampling(temperature=1.5, top_p=0.99),
}
_TEXT = (
    "the river runs past an old town where people sell bread and fish while children play near a bridge "
    "that was built long before any road came over those green hills to bring news from far away"
)
WORDS = _TEXT.split()


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 128
    new_tokens: int = 64
    sampling: str = "top-p"

    def request(self, number: int) -> Request:
        """A word is at least one token in any tokenizer, so `truncate` makes the length exact."""
        words = random.Random(number).choices(WORDS, k=self.prompt_tokens)
        return Request(
            id=number,
            inputs=" ".join(words),
            max_new_tokens=self.new_tokens,
            sampling=replace(SAMPLINGS[self.sampling], seed=number),
            truncate=self.prompt_tokens,
            ignore_eos_token=True,
        )
