"""One request's tokens and the rules that finish it."""

import math

from shard.backends.base import Logits
from shard.sampling.sampler import Choice, Sampler, Shortlist
from shard.text import StopStrings, TextStream, Vocabulary
from shard.types import FinishReason, GeneratedText, Generation, LogitsError, Request, RequestError, Token


class Sequence:
    """The slot holds the prompt and all of the output except its last token, which is fed next."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        max_new_tokens: int,
        sampler: Sampler,
        vocabulary: Vocabulary,
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.output: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.prompt_logprobs: list[float] | None = None  # sent once, with the first token
        self._max_new_tokens = max_new_tokens
        self.sampler = sampler
        self._vocabulary = vocabulary
        self._stream = TextStream(vocabulary, prompt)
        self._piece: str | None = None  # the last token's text, decoded when first needed
        self._stops = StopStrings(request.stop_sequences)

    @property
    def is_running(self) -> bool:
        return self.finish_reason is None

    @property
    def next_position(self) -> int:
        return len(self.prompt) + len(self.output) - 1

    def advance(self, logits: Logits | Shortlist) -> Choice | RequestError:
        """Append a token: all that the next forward has to wait for. `report` does the rest."""
        try:
            choice = self.sampler.choose(logits)
        except RequestError as error:
            self.finish_reason = FinishReason.EOS_TOKEN
            return error
        self.output.append(choice.token)
        if len(self.output) >= self._max_new_tokens:
            self.finish_reason = FinishReason.LENGTH
        elif choice.token in self._vocabulary.eos_ids and not self.request.ignore_eos_token:
            self.finish_reason = FinishReason.EOS_TOKEN
        self._piece = None
        if self.is_running and self.request.stop_sequences and self._stops.found_after(self._last_piece()):
            self.finish_reason = FinishReason.STOP_SEQUENCE
        return choice

    def _last_piece(self) -> str:
        if self._piece is None:
            self._piece = self._stream.push(self.output[-1], last=not self.is_running)
        return self._piece

    def report(self, choice: Choice) -> Generation:
        vocabulary = self._vocabulary
        logprob, ranked = choice.logprobs(self.request.top_n_tokens)
        prompt_tokens: tuple[Token, ...] = ()
        if self.prompt_logprobs is not None:
            prompt_tokens = tuple(map(vocabulary.token, self.prompt, [math.nan, *self.prompt_logprobs]))
            self.prompt_logprobs = None
        return Generation(
            self.request.id,
            Token(choice.token, logprob, self._last_piece(), choice.token in vocabulary.special_ids),
            None if self.finish_reason is None else self._ending(self.finish_reason),
            tuple(vocabulary.token(*entry) for entry in ranked) if ranked else (),
            prompt_tokens,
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
