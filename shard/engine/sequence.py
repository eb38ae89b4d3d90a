"""One request's tokens and the rules that finish it."""

import math
from array import array
from collections import abc

from shard.engine.drafts import NgramDrafter
from shard.sampling.choose import Outcome
from shard.sampling.sampler import Choice, Sampler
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
    """The cache holds the first `computed` of its tokens, which are the prompt and then the output."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        max_new_tokens: int,
        sampler: Sampler,
        vocabulary: Vocabulary,
        adapter: int = 0,
        adapter_serial: int = 0,
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.output: list[int] = []
        self.tokens = array("i", prompt)
        self.adapter, self.adapter_serial = adapter, adapter_serial
        self.slot = -1
        self.tables: abc.Sequence[abc.Sequence[int]] = ()  # of its blocks, which only the cache changes
        self.computed = 0
        self._unsettled = 0  # the end of the tokens that it has to compute again with its next step
        self._furthest = 0  # that it had computed when it gave up its blocks
        self.reused = 0  # the prompt tokens that were found in the cache
        self.outcomes: list[Outcome] = []  # chosen, and not yet sent
        self._drafter = NgramDrafter()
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
    def is_stepping(self) -> bool:
        """Whether only its newest token is left to compute, and those that it fell back over."""
        newest = max(self.computed, self._unsettled)
        return newest + 1 == len(self.tokens) > len(self.prompt) and self.finish_reason is None

    @property
    def reusable(self) -> int:
        """The tokens whose logits it does not need."""
        if self.scores and self.request.prefill_logprobs and not self.output:
            return self.scores.count - 1
        return len(self.tokens) - 1

    @property
    def is_scoring(self) -> bool:
        """Whether its next piece gives prompt logprobs."""
        return self.request.prefill_logprobs and not self.output and self.computed >= self.reusable

    @property
    def piece_end(self) -> int:
        """What was scored before it gave up its blocks is computed again in pieces of its own."""
        is_rescoring = self.request.prefill_logprobs and not self.output and not self.is_scoring
        return self.reusable if is_rescoring else len(self.tokens)

    @property
    def tokens_left(self) -> int:
        return self._max_new_tokens - len(self.output)

    def skip_to(self, count: int) -> int:
        """The cache holds so many of its tokens. Returns those of the prompt that it is spared."""
        spared = max(min(count, len(self.prompt)) - max(self.computed, self._furthest), 0)
        self.computed, self.reused = count, self.reused + spared
        return spared

    def fall_back(self, count: int) -> None:
        """A recurrent state cannot give up the last of a step's tokens, so all of them are to do again."""
        self.computed, self._unsettled = count, self.computed

    def rewind(self) -> None:
        self._unsettled = 0
        self._furthest, self.computed, self.tables = max(self._furthest, self.computed), 0, ()

    def draft(self, most: int) -> abc.Sequence[int]:
        return self._drafter.propose(self.tokens, min(most, self.tokens_left - 1))

    def end_drafts(self, accepted: int) -> None:
        self._drafter.record(accepted)

    def accept(self, outcome: Outcome) -> None:
        """Append a token: all that the next forward has to wait for. `report` does the rest."""
        self.outcomes.append(outcome)
        if isinstance(outcome, RequestError):
            self.finish_reason, self.has_failed = FinishReason.EOS_TOKEN, True
            return
        self.output.append(outcome.token)
        self.tokens.append(outcome.token)
        if len(self.output) >= self._max_new_tokens:
            self.finish_reason = FinishReason.LENGTH
        elif outcome.token in self._vocabulary.eos_ids and not self.request.ignore_eos_token:
            self.finish_reason = FinishReason.EOS_TOKEN
        elif outcome.token in self.request.stop_token_ids or self._completes_stop_string(outcome.token):
            self.finish_reason = FinishReason.STOP_SEQUENCE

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


class PromptScores:
    """A prompt's tokens with their logprobs, spelt as each chunk is scored so that no step pays for all."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._vocabulary = vocabulary
        self._unscored = zip(prompt, vocabulary.spellings(prompt), strict=True)
        self._tokens: list[Token] = []
        self._rivals: list[tuple[Token, ...]] = []
        self.count = 0  # of the tokens that have a logprob
        self.add([math.nan])  # nothing predicts the first token

    def add(
        self, logprobs: abc.Iterable[float], likeliest: abc.Sequence[list[tuple[int, float]]] = ()
    ) -> None:
        special, alone = self._vocabulary.special_ids, self._vocabulary.token
        for logprob, (id_, text) in zip(logprobs, self._unscored, strict=False):
            self._tokens.append(Token(id_, logprob, text, id_ in special))
            self.count += 1
        self._rivals += (tuple(alone(*each) for each in row) for row in likeliest)

    def take(self) -> tuple[tuple[Token, ...], tuple[tuple[Token, ...], ...]]:
        """The tokens and the rows of alternatives that were added since the last call."""
        taken = tuple(self._tokens), tuple(self._rivals)
        self._tokens, self._rivals = [], []
        return taken
