"""Which of the scheduler's features are on: those that are asked for and that the back end allows."""

from typing import NamedTuple

from loguru import logger

from shard.backends.base import Capabilities
from shard.config import ShardConfig


class Features(NamedTuple):
    prefix_caching: bool = False
    chunk_tokens: int = 0  # of prompts between two steps; 0 computes every prompt within its Prefill
    drafts: int = 0

    @classmethod
    def granted(cls, config: ShardConfig, capabilities: Capabilities) -> "Features":
        """Logs, in one line, what was asked for and is not to be had."""
        asked = cls(config.prefix_caching, config.prefill_chunk_tokens, config.speculate)
        if capabilities.appends:
            if asked.drafts > capabilities.max_drafts:
                logger.warning(
                    f"--speculate is {asked.drafts}, and this engine verifies at most "
                    f"{capabilities.max_drafts} drafts a step"
                )
            return asked._replace(drafts=min(asked.drafts, capabilities.max_drafts))
        flags = ("--prefix-caching", "--prefill-chunk-tokens", "--speculate")
        if refused := [flag for flag, value in zip(flags, asked, strict=True) if value]:
            other = "The native Neuron engine" if config.backend == "neuron" else "The batched CPU decoder"
            logger.log(
                "WARNING" if asked.drafts else "INFO",  # the other two are on by default
                f"Serving without {', '.join(refused)}: this model's engine computes only whole prompts and "
                f"one token a step. {other} has these features, for the families that it knows",
            )
        return cls()
