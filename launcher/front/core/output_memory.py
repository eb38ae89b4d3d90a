"""What a request's output may take of the front's memory, until its reply has been written."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.front.core.bodies import Options, Parameters
from launcher.front.core.errors import ApiError, invalid
from launcher.front.core.memory_budget import Reserve
from launcher.front.core.run import Run
from launcher.http_config import HttpConfig
from launcher.limits import (
    BYTES_PER_LOGPROB,
    BYTES_PER_PROMPT_LOGPROB,
    BYTES_PER_TOKEN,
    BYTES_TO_LIST_A_LOGPROB,
    LEAST_OUTPUT_BYTES,
)
from shard.types import Limits

_TEXT_SHARE = 10  # a reply holds a byte of text several times, and JSON may escape it as six


class OutputMemory:
    def __init__(self, config: HttpConfig, limits: Limits) -> None:
        longest = limits.max_total_tokens * (1 + config.max_top_n_tokens)
        # One sequence is never refused.
        self._most = max(LEAST_OUTPUT_BYTES, longest * (BYTES_PER_LOGPROB + BYTES_TO_LIST_A_LOGPROB))
        self.most_text_bytes = self._most // _TEXT_SHARE

    def fit(self, runs: Sequence[Run], parameters: Parameters, reserve: Reserve) -> None:
        """Reserves room for the runs. Without a `max_new_tokens` from the client, they get what fits."""
        per_token = BYTES_PER_TOKEN
        if parameters.lists_tokens:
            rounds = len(runs) if isinstance(parameters, Options) else 1  # choices are listed one at a time
            per_logprob = BYTES_PER_LOGPROB + BYTES_TO_LIST_A_LOGPROB // rounds
            if parameters.decoder_input_details:
                per_logprob = max(per_logprob, BYTES_PER_PROMPT_LOGPROB)
            per_token = (1 + parameters.top_n_tokens) * per_logprob
        repeats_prompt = parameters.decoder_input_details or parameters.return_full_text
        repeated = sum(run.input_length for run in runs) if repeats_prompt else 0
        most = self._most // per_token
        if parameters.max_new_tokens is None:
            for run in runs:
                fitting = max((most - repeated) // len(runs), run.request.min_new_tokens, 1)
                run.request = replace(run.request, max_new_tokens=min(run.request.max_new_tokens, fitting))
        tokens = repeated + sum(run.request.max_new_tokens for run in runs)
        if tokens > most:
            such = f" with {1 + parameters.top_n_tokens} logprob(s) each" if parameters.lists_tokens else ""
            raise invalid(
                f"the reply's {len(runs)} sequences may have {tokens} tokens{such}, and the limit is {most}: "
                "ask for fewer choices, tokens or logprobs, or split the request"
            )
        if len(runs) > 1:
            reserve(tokens * per_token)
        elif parameters.decoder_input_details:  # these come far faster than generated tokens, read or not
            reserve(repeated * (1 + runs[0].request.prefill_top_tokens) * BYTES_PER_PROMPT_LOGPROB)

    def too_much_text(self) -> ApiError:
        return invalid(
            f"the reply passes the limit of {self.most_text_bytes} bytes of text: "
            "ask for fewer choices, tokens or logprobs, or split the request"
        )
