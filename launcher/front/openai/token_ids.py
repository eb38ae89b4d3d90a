"""What vLLM's `return_token_ids` adds to a reply."""

from collections.abc import Iterable, Sequence

from typing_extensions import TypedDict

from launcher.front.core.reply_writer import logprob_of
from launcher.front.core.run import Run
from shard.text import Vocabulary
from shard.types import Token


class RankedLogprob(TypedDict):
    logprob: float
    rank: int | None  # from 1. None for a chosen token that is not among the alternatives
    decoded_token: str


LogprobsById = list[dict[int, RankedLogprob] | None]  # None for a prompt's first token


def prompt_ids(vocabulary: Vocabulary, run: Run) -> list[int]:
    """As the shard reads them."""
    request = run.request
    if request.input_ids:
        return list(request.input_ids[-run.input_length :])
    return vocabulary.encode(request.inputs, request.add_special_tokens, request.truncate)


def logprobs_by_id(tokens: Iterable[Token], rivals: Iterable[Sequence[Token]]) -> LogprobsById:
    """OpenAI's forms name a token by its text, which several may share."""
    return [_ranked(token, others) or None for token, others in zip(tokens, rivals, strict=True)]


def _ranked(token: Token, rivals: Sequence[Token]) -> dict[int, RankedLogprob]:
    ranks = {rival.id: rank for rank, rival in enumerate(rivals, 1)}
    return {
        each.id: {"logprob": each.logprob, "rank": ranks.get(each.id), "decoded_token": each.text}
        for each in (token, *(rival for rival in rivals if rival.id != token.id))
        if logprob_of(each) is not None
    }
