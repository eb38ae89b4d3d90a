"""From a request to a sequence, or to the reason why it cannot be served."""

import math
from dataclasses import replace
from itertools import repeat

from loguru import logger

from shard.backends.base import Capabilities
from shard.config import ShardConfig
from shard.engine.adapters import Adapters
from shard.engine.sequence import PromptScores, Sequence
from shard.grammar.widths import Source
from shard.sampling.penalties import Watermark
from shard.sampling.sampler import Sampler
from shard.system.memory import return_freed_memory
from shard.text import Vocabulary
from shard.types import (
    MAX_PREFILL_TOP_TOKENS,
    MAX_PROMPT_CHARACTERS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    MAX_TOP_N_TOKENS,
    LimitError,
    Limits,
    Request,
)


class Admission:
    def __init__(self, config: ShardConfig, capabilities: Capabilities, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.limits = Limits(
            slots=min(config.max_batch_size, capabilities.slots),
            max_input_tokens=min(config.max_input_tokens, capabilities.max_prompt_tokens),
            max_total_tokens=min(config.max_total_tokens, capabilities.slot_length),
        )
        # Whoever asks for chunks can wait for a first token, also where the engine cannot cut prompts.
        self.may_defer = config.prefill_chunk_tokens > 0
        self._capabilities = capabilities
        self._has_warned = False
        self._watermark = Watermark(config.watermark_gamma, config.watermark_delta)
        self.adapters = Adapters(config, capabilities, vocabulary)

    def prepare(self) -> None:
        """Pay now what the first request with a grammar would make every stream wait for."""
        for each in self.adapters:
            each.grammars.prepare()
        return_freed_memory()  # start-up ends here, and leaves tens of MB

    def admit(self, request: Request) -> Sequence:
        only_counts_prompt = request.prefill_logprobs and not self._capabilities.prompt_logits
        if only_counts_prompt:
            request = replace(request, prefill_logprobs=False)
            self._warn_of_missing_logprobs()
        self._check_features(request)
        self._check_sizes(request)
        place, serial, vocabulary, grammars = self.adapters.chosen_by(request)
        prompt = self._tokenize(request, vocabulary)
        # The last token is never fed back, so it needs no position.
        max_new_tokens = min(request.max_new_tokens, self.limits.max_total_tokens - len(prompt) + 1)
        sampling = request.sampling
        sampler = Sampler(
            sampling,
            prompt,
            max_new_tokens,
            self._watermark if sampling.watermark else None,
            grammars.constraint(Source.of(sampling), request.scope) if sampling.has_grammar else None,
            request.top_n_tokens,
            self.adapters.eos_ids(vocabulary).union(request.stop_token_ids),
            request.min_new_tokens,
        )
        sequence = Sequence(request, prompt, max_new_tokens, sampler, vocabulary, place, serial)
        if only_counts_prompt:
            sequence.scores = PromptScores(vocabulary, prompt)
            sequence.scores.add(repeat(math.nan))
        return sequence

    def _check_features(self, request: Request) -> None:
        if request.has_image:
            raise LimitError("Images are not supported: this shard serves text-only models")

    def _warn_of_missing_logprobs(self) -> None:
        """A refusal would fail every plain completion behind TGI's router, which asks in order to count."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A request asked for prompt logprobs (decoder_input_details, or /v1/completions behind TGI's "
                "router). This engine has no graph for them, so the prompt's tokens have none. To have "
                "them, serve or export the model with --enable-prefill-logprobs or --neuron-engine native"
            )

    def _check_sizes(self, request: Request) -> None:
        if request.max_new_tokens < 1:
            raise LimitError("`max_new_tokens` must be at least 1")
        if not 0 <= request.min_new_tokens <= request.max_new_tokens:
            raise LimitError(
                f"`min_new_tokens` must be from 0 to `max_new_tokens`, which is {request.max_new_tokens}, "
                f"not {request.min_new_tokens}"
            )
        for name, ids in (
            ("the prompt", request.input_ids),
            ("stop_token_ids", request.stop_token_ids),
            ("logit_bias", [id_ for id_, _ in request.sampling.logit_bias]),
        ):
            if ids and not 0 <= min(ids) <= max(ids) < self._capabilities.vocab_size:
                last = self._capabilities.vocab_size - 1
                raise LimitError(f"The token ids in {name} must be from 0 to {last}")
        longest_stop = max(map(len, request.stop_sequences), default=0)
        for what, size, limit in (
            ("characters in the prompt", len(request.inputs), MAX_PROMPT_CHARACTERS),
            ("stop_token_ids", len(request.stop_token_ids), MAX_STOP_STRINGS),
            ("stop strings", len(request.stop_sequences), MAX_STOP_STRINGS),
            ("characters in a stop string", longest_stop, MAX_STOP_CHARACTERS),
            ("characters in grammar_after", len(request.sampling.grammar_after), MAX_STOP_CHARACTERS),
            ("`logprobs` with `echo`", request.prefill_top_tokens, MAX_PREFILL_TOP_TOKENS),
            ("top_n_tokens", min(request.top_n_tokens, self._capabilities.vocab_size), MAX_TOP_N_TOKENS),
        ):
            if size > limit:
                raise LimitError(f"Too many {what}: {size}, and the limit is {limit}")

    def _tokenize(self, request: Request, vocabulary: Vocabulary) -> list[int]:
        limit = self.limits.max_input_tokens
        if request.input_ids:
            prompt = list(request.input_ids[-request.truncate :])
        else:
            prompt = vocabulary.encode(request.inputs, request.add_special_tokens, request.truncate, limit)
        if not prompt:
            if vocabulary.bos_id is None:
                raise LimitError("The prompt is empty, and the model has no BOS token to start from")
            prompt = [vocabulary.bos_id]
        if len(prompt) > limit:
            raise LimitError(
                f"The prompt has {len(prompt)} tokens, and the limit is {limit}. "
                "Shorten it, set `truncate`, or raise --max-input-tokens"
            )
        if max(prompt) >= self._capabilities.vocab_size:
            raise LimitError(
                f"The prompt holds a token beyond the model's {self._capabilities.vocab_size} "
                "embeddings. Resize them to the tokenizer and save the model again"
            )
        return prompt
