"""/v1/completions, and the parts of a reply that it shares with chat."""

import time
import uuid
from collections.abc import Sequence
from functools import partial

from launcher.front.core.bodies import Document, Prompt
from launcher.front.core.errors import ApiError, invalid
from launcher.front.core.reply_writer import (
    Reply,
    compute_headers,
    json_array,
    reply_cost,
    timing_headers,
    to_json,
)
from launcher.front.core.run import Run
from launcher.front.core.service import Service
from launcher.front.core.validation import kept_tokens
from launcher.front.openai.bodies import CompletionBody
from launcher.front.openai.replies import (
    CompletionChoice,
    CompletionReply,
    Envelope,
    Usage,
    completion_logprobs,
    offsets_in,
)
from launcher.front.openai.token_ids import logprobs_by_id, prompt_ids
from shard import __version__
from shard.text import Vocabulary
from shard.types import Generation, Token


async def completions(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(CompletionBody, document)
    prompts = _prompts(body, service.config.max_client_batch_size)
    options = body.options(service.model)
    if options.decoder_input_details and not service.model.has_prompt_logprobs:
        raise invalid(
            "`echo` with `logprobs` needs the prompt's logprobs, which this engine does not compute: "
            "serve the model with --enable-prefill-logprobs or --neuron-engine native"
        )
    head = envelope("text_completion", "cmpl", service.model.answering(body.model))
    vocabulary = service.model.texts(options.adapter_id).vocabulary
    echoes = [""] * len(prompts)
    if body.echo:
        kept = kept_tokens(options, service.limits)
        echoes = await service.compute(document.size, partial(_texts, prompts, vocabulary, kept))
    if body.n * sum(len(echo.encode()) for echo in echoes) > service.output.most_text_bytes:
        raise service.output.too_much_text()
    choices = [_Choice(body, echo, vocabulary) for echo in echoes for _ in range(body.n)]

    def counts(runs: Sequence[Run]) -> Usage:
        return usage(runs, body.n, sum(choices[run.index].tokens for run in runs))

    def event(run: Run, generation: Generation) -> CompletionReply:
        content: CompletionReply = {**head, "choices": [choices[run.index].part(run, [generation])]}
        is_last = generation.generated_text is not None
        if body.stream_options.continuous_usage_stats or (is_last and not body.stream_options.include_usage):
            content["usage"] = counts([run])
        return content

    async def send(run: Run, fresh: list[Generation]) -> None:
        cost = (
            run.input_length * (1 + options.top_n_tokens)
            if (body.echo or body.return_token_ids) and not choices[run.index].tokens
            else 0
        )
        await reply.events(await service.compute(cost, lambda: [event(run, each) for each in fresh]))

    def whole(runs: Sequence[Run]) -> list[str]:
        parts = [to_json(choices[run.index].part(run, run.generations)) for run in runs]
        return reply_json(head, parts, counts(runs))

    if body.stream:
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        reply.plan_stream(compute_headers(service, texts))
        runs = await service.generate(document.caller, prompts, options, send)
        if body.stream_options.include_usage:
            await reply.events([{**head, "choices": [], "usage": counts(runs)}])
    else:
        runs = await service.generate(document.caller, prompts, options)
        cost = reply_cost(runs) + body.return_token_ids * body.n * document.size
        parts = await service.compute(cost, partial(whole, runs))
        await reply.json_parts(parts, timing_headers(service, runs))


class _Choice:
    def __init__(self, body: CompletionBody, echo: str, vocabulary: Vocabulary) -> None:
        self.tokens = 0
        self._body = body
        self._echo = echo
        self._vocabulary = vocabulary
        self._visible = body.visible_text()
        self._offset = 0

    def part(self, run: Run, generations: Sequence[Generation]) -> CompletionChoice:
        """What these tokens add to the choice. With `echo`, the prompt goes before the first."""
        text, offsets = "", []
        tokens: list[Token] = []
        rivals: list[Sequence[Token]] = []
        if self._body.echo and not self.tokens:
            text = self._echo
            tokens += generations[0].prefill_tokens
            rivals += [(), *generations[0].prefill_top_tokens]
            rivals = (rivals + [()] * len(tokens))[: len(tokens)]
            offsets, self._offset = offsets_in(text, tokens), len(text)
        if self._body.max_tokens == 0:  # the shard has made one token all the same
            generations, reason = [], "length"
        else:
            text += "".join(map(self._visible.add, generations))
            reason = self._visible.finish_reason(generations[-1]) or ""
        is_first, self.tokens = not self.tokens, self.tokens + len(generations)
        choice: CompletionChoice = {
            "index": run.index,
            "text": text,
            "logprobs": None,
            "finish_reason": reason,
        }
        if self._body.logprobs is not None:
            for generation in generations:
                tokens.append(generation.token)
                rivals.append(generation.top_tokens)
                offsets.append(self._offset)
                self._offset += 0 if generation.token.special else len(generation.token.text)
            choice["logprobs"] = completion_logprobs(tokens, rivals, offsets)
        if self._body.return_token_ids:
            choice["token_ids"] = [generation.token.id for generation in generations]
            if is_first:
                choice["prompt_token_ids"] = prompt_ids(self._vocabulary, run)
            if self._body.logprobs is not None:
                choice["logprobs_by_id"] = logprobs_by_id(tokens, rivals)
        return choice


def _prompts(body: CompletionBody, most: int) -> Sequence[Prompt]:
    if body.suffix:
        raise ApiError(422, "suffix not supported", "Suffix is not supported: write it into the prompt")
    if len(body.prompts) > most:
        cause = f"Number of prompts exceeds the maximum allowed batch size of {most}"
        raise ApiError(422, "batch size exceeded", cause)
    return body.prompts


def _texts(prompts: Sequence[Prompt], vocabulary: Vocabulary, kept: int | None) -> list[str]:
    """As the model gets them."""

    def text(prompt: Prompt) -> str:
        if not isinstance(prompt, str):
            return vocabulary.decode(prompt[-kept:] if kept else prompt)
        is_cut = kept and len(vocabulary.encode(prompt, truncate=kept + 1)) > kept
        return vocabulary.decode(vocabulary.encode(prompt, truncate=kept or 0)) if is_cut else prompt

    return [*map(text, prompts)]


def envelope(kind: str, id_prefix: str, model: str) -> Envelope:
    return {
        "object": kind,
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": f"neuron-shard-{__version__}",
    }


def reply_json(head: Envelope, choices: Sequence[str], counts: Usage) -> list[str]:
    """Choices are turned into JSON one at a time, which spares memory and lets the event loop run."""
    return [f'{to_json(head)[:-1]},"choices":', *json_array(choices), f',"usage":{to_json(counts)}}}']


def usage(runs: Sequence[Run], n: int = 1, generated: int | None = None) -> Usage:
    """A prompt counts once for its `n` runs, and as cached only as far as none of them computed it."""
    alike = [runs[first : first + n] for first in range(0, len(runs), n)]
    prompt = sum(group[0].input_length for group in alike)
    cached = sum(min(run.generations[0].cached_tokens for run in group) for group in alike)
    completion = sum(len(run.generations) for run in runs) if generated is None else generated
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
