"""One request's tokens and the rules that finish it."""

import math
from array import array
from collections import abc

from shard.backends.base import Logits
from shard.engine.prompt_scores import PromptScores
from shard.sampling.sampler import Choice, Sampler, Shortlist
from shard.text import StopStrings, TextStream, Vocabulary
from shard.types import (
    FinishReason,
    GeneratedText,
    Generation,
    LogitsError,
    Request,
    RequestError,
    Token,
)


class Sequence:
    """Its slot holds the first `computed` of its tokens, which are the prompt and then the output."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        max_new_tokens: int,
        sampler: Sampler,
        vocabulary: Vocabulary,
        adapter: int = 0,
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.output: list[int] = []
        self.tokens = array("i", prompt)
        self.adapter = adapter
        self.slot = -1
        self.computed = 0
        self.reused = 0  # the prompt tokens that were found in the cache
        self.drafts: abc.Sequence[int] = ()  # guesses, which the step under way verifies
        self.finish_reason: FinishReason | None = None
        self.has_failed = False
        self.scores = PromptScores(vocabulary, prompt) if request.prefill_logprobs else None
        self._max_new_tokens = max_new_tokens
        self.sampler = sampler
        self._vocabulary = vocabulary
        # A grammar has counted the first token's space, which a tokenizer drops at the start of a text.
        context = vocabulary.word if request.sampling.grammar_type.is_exact else prompt
        self._stream = TextStream(vocabulary, context)
        self._reported = 0
        self._stops = StopStrings(request.stop_sequences)
        self._searched = TextStream(vocabulary, context)  # for stop strings; it runs ahead of the reports

    @property
    def is_running(self) -> bool:
        return self.finish_reason is None

    @property
    def lineage(self) -> tuple[str, int]:
        return self.request.scope, self.adapter

    @property
    def is_scored(self) -> bool:
        return self.request.prefill_logprobs

    @property
    def tokens_left(self) -> int:
        return self._max_new_tokens - len(self.output)

    @property
    def next_position(self) -> int:
        return len(self.prompt) + len(self.output) - 1

    def advance(self, logits: Logits | Shortlist) -> Choice | RequestError:
        """Append a token: all that the next forward has to wait for. `report` does the rest."""
        try:
            choice = self.sampler.choose(logits)
        except RequestError as error:
            self.finish_reason, self.has_failed = FinishReason.EOS_TOKEN, True
            return error
        return self.accept(choice)

    def accept(self, choice: Choice) -> Choice:
        """Append a token that the sampler has chosen."""
        self.output.append(choice.token)
        self.tokens.append(choice.token)
        if len(self.output) >= self._max_new_tokens:
            self.finish_reason = FinishReason.LENGTH
        elif choice.token in self._vocabulary.eos_ids and not self.request.ignore_eos_token:
            self.finish_reason = FinishReason.EOS_TOKEN
        elif choice.token in self.request.stop_token_ids or self._completes_stop_string(choice.token):
            self.finish_reason = FinishReason.STOP_SEQUENCE
        return choice

    def _completes_stop_string(self, token: int) -> bool:
        if not self.request.stop_sequences:
            return False
        is_found = self._stops.found_after(self._searched.push(token))
        if is_found and len(self.output) <= self.request.min_new_tokens:
            self._stops = StopStrings(self.request.stop_sequences)  # or it would be found again later
            return False
        return is_found

    def report(self, choice: Choice) -> Generation:
        """The Generation of the oldest token that has had none."""
        self._reported += 1
        reason = self.finish_reason if self._reported == len(self.output) and not self.has_failed else None
        text = self._stream.push(choice.token, last=reason is not None)
        logprob, ranked = choice.logprobs(self.request.top_n_tokens)
        prompt_tokens, prompt_rivals = self.scores.take() if self.scores else ((), ())
        return Generation(
            self.request.id,
            Token(choice.token, logprob, text, choice.token in self._vocabulary.special_ids),
            None if reason is None else self._ending(reason),
            tuple(self._stream.alternative(*entry) for entry in ranked) if ranked else (),
            prompt_tokens,
            cached_tokens=self.reused if self._reported == 1 else 0,
            prefill_top_tokens=prompt_rivals,
        )

    def cut_short(self, error: RequestError) -> Generation:
        return cut_short(self.request, self._vocabulary, error, self._ending(FinishReason.EOS_TOKEN))

    def _ending(self, reason: FinishReason) -> GeneratedText:
        seed = self.request.sampling.seed if self.request.sampling.is_random else None
        return GeneratedText(self._stream.whole(self.output), len(self.output), reason, seed)


def cut_short(
    request: Request, vocabulary: Vocabulary, error: RequestError, so_far: GeneratedText | None = None
) -> Generation:
    """End one request of several. Routers have no error for that, and would resubmit after LENGTH."""
    ending = so_far or GeneratedText("", 0, FinishReason.EOS_TOKEN, None)
    return Generation(
        request.id,
        Token(min(vocabulary.eos_ids, default=0), math.nan, "", special=True),
        ending._replace(generated_tokens=ending.generated_tokens + 1),
        error=str(error),
        refused=not isinstance(error, LogitsError),
    )
