"""/v1/completions, and the parts of a reply that it shares with chat."""

import time
import uuid
from collections.abc import Sequence

from launcher.front.core.bodies import Document
from launcher.front.core.errors import ApiError
from launcher.front.core.reply_parts import compute_headers, reply_cost, timing_headers
from launcher.front.core.reply_writer import Reply
from launcher.front.core.run import Run
from launcher.front.core.service import Service
from launcher.front.openai.bodies import CompletionBody
from launcher.front.openai.replies import CompletionChoice, CompletionReply, Envelope, Usage
from launcher.front.openai.visible_text import VisibleText
from shard import __version__
from shard.types import Generation


async def completions(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(CompletionBody, document)
    prompts = _prompts(body, service.config.max_client_batch_size)
    head = envelope("text_completion", "cmpl", service.config.model_id)
    texts = [VisibleText(body.stops) for _ in prompts]

    def part(run: Run, generations: list[Generation]) -> CompletionChoice:
        visible = texts[run.index]
        text = "".join(map(visible.add, generations))
        reason = visible.finish_reason(generations[-1]) or ""
        return {"index": run.index, "text": text, "logprobs": None, "finish_reason": reason}

    def event(run: Run, generation: Generation) -> CompletionReply:
        content: CompletionReply = {**head, "choices": [part(run, [generation])]}
        if generation.generated_text is not None:
            content["usage"] = usage([run])
        return content

    async def send(run: Run, fresh: list[Generation]) -> None:
        await reply.events([event(run, generation) for generation in fresh])

    if body.stream:
        await reply.start_stream(compute_headers(service, prompts), openai=True)
        await service.generate(prompts, body.parameters(), send)
    else:
        runs = await service.generate(prompts, body.parameters())
        choices = await service.compute(
            reply_cost(runs), lambda: [part(run, run.generations) for run in runs]
        )
        whole: CompletionReply = {**head, "choices": choices, "usage": usage(runs)}
        await reply.json(whole, timing_headers(service, runs))


def _prompts(body: CompletionBody, most: int) -> list[str]:
    if body.suffix:
        raise ApiError(422, "suffix not supported", "Suffix is not supported: write it into the prompt")
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if len(prompts) > most:
        cause = f"Number of prompts exceeds the maximum allowed batch size of {most}"
        raise ApiError(422, "batch size exceeded", cause)
    return prompts


def envelope(kind: str, id_prefix: str, model: str) -> Envelope:
    return {
        "object": kind,
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": f"neuron-shard-{__version__}",
    }


def usage(runs: Sequence[Run]) -> Usage:
    prompt = sum(run.input_length for run in runs)
    completion = sum(len(run.generations) for run in runs)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
