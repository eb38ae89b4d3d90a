"""TGI's own routes: /, /generate and /generate_stream."""

import math
from collections.abc import Sequence
from statistics import fmean

from launcher.front.bodies import Document, GenerateBody
from launcher.front.errors import invalid
from launcher.front.exchange import Reply
from launcher.front.replies import (
    Details,
    Ending,
    GenerateEvent,
    GenerateReply,
    OutputToken,
    SequenceDetails,
)
from launcher.front.runs import Run
from launcher.front.service import Service
from shard.types import GeneratedText, Generation, Token


async def generate(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(GenerateBody, document)
    if body.stream:
        raise invalid("`stream` is not supported on /generate: use /generate_stream")
    await reply.json(*await _generate_whole(service, body))


async def generate_stream(service: Service, document: Document, reply: Reply) -> None:
    await _stream(service, await service.parse(GenerateBody, document), reply)


async def generate_like_a_pipeline(service: Service, document: Document, reply: Reply) -> None:
    """As the text-generation pipeline answers: in a list, and by default with the prompt in front."""
    body = await service.parse(GenerateBody, document)
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = True
    if body.stream:
        await _stream(service, body, reply)
    else:
        content, headers = await _generate_whole(service, body)
        await reply.json([content], headers)


async def _generate_whole(service: Service, body: GenerateBody) -> tuple[GenerateReply, dict[str, str]]:
    best, *others = sorted(await service.generate([body.inputs], body.parameters), key=_surprise)
    content: GenerateReply = {"generated_text": _text(body, best.result)}
    if body.parameters.details or body.parameters.decoder_input_details:
        details: Details = {**_details(best)}
        if others:
            details["best_of_sequences"] = [
                {"generated_text": _text(body, run.result), **_details(run)} for run in others
            ]
        content["details"] = details
    return content, timing_headers(service, [best])


async def _stream(service: Service, body: GenerateBody, reply: Reply) -> None:
    await reply.start_stream(compute_headers(service, [body.inputs]))
    if body.parameters.best_of != 1:
        raise invalid("`best_of` != 1 is not supported when streaming tokens")
    if body.parameters.decoder_input_details:
        raise invalid("`decoder_input_details` == true is not supported when streaming tokens")

    async def send(run: Run, fresh: list[Generation]) -> None:
        first = len(run.generations) - len(fresh) + 1
        await reply.events([_event(body, run, index, each) for index, each in enumerate(fresh, first)])

    await service.generate([body.inputs], body.parameters, send)


def _event(body: GenerateBody, run: Run, index: int, generation: Generation) -> GenerateEvent:
    token = _token(generation.token)
    event: GenerateEvent = {"index": index, "token": token, "generated_text": None, "details": None}
    if generation.top_tokens:
        event["top_tokens"] = [_token(each) for each in generation.top_tokens]
    if (result := generation.generated_text) is not None:
        event["generated_text"] = _text(body, result)
        if body.parameters.details:
            event["details"] = {**_ending(result), "input_length": run.input_length}
    return event


def _surprise(run: Run) -> float:
    return -fmean(generation.token.logprob for generation in run.generations)


def _text(body: GenerateBody, result: GeneratedText) -> str:
    return body.inputs + result.text if body.parameters.return_full_text else result.text


def _ending(result: GeneratedText) -> Ending:
    reason = result.finish_reason.name.lower()
    return {"finish_reason": reason, "generated_tokens": result.generated_tokens, "seed": result.seed}


def _details(run: Run) -> SequenceDetails:
    prompt = run.generations[0].prefill_tokens
    details: SequenceDetails = {
        **_ending(run.result),
        "prefill": [{"id": each.id, "text": each.text, "logprob": logprob_of(each)} for each in prompt],
        "tokens": [_token(generation.token) for generation in run.generations],
    }
    if run.request.top_n_tokens:
        details["top_tokens"] = [[_token(each) for each in step.top_tokens] for step in run.generations]
    return details


def _token(token: Token) -> OutputToken:
    return {"id": token.id, "text": token.text, "logprob": logprob_of(token), "special": token.special}


def logprob_of(token: Token) -> float | None:
    """JSON has no NaN, which is the logprob of a prompt's first token."""
    return token.logprob if math.isfinite(token.logprob) else None


def compute_headers(service: Service, prompts: Sequence[str]) -> dict[str, str]:
    return {"x-compute-type": service.shard.device_type, "x-compute-characters": str(sum(map(len, prompts)))}


def timing_headers(service: Service, runs: Sequence[Run]) -> dict[str, str]:
    """Counts are summed over the runs; times are those of the slowest."""
    slowest = max(runs, key=lambda run: run.timings.total)
    timings = slowest.timings
    seconds = {
        "x-total-time": timings.total,
        "x-validation-time": timings.validation,
        "x-queue-time": timings.queue,
        "x-inference-time": timings.inference,
        "x-time-per-token": timings.inference / len(slowest.generations),
    }
    return {
        **compute_headers(service, [run.request.inputs for run in runs]),
        **{name: str(int(value * 1000)) for name, value in seconds.items()},
        "x-compute-time": f"{timings.total:.6f}",
        "x-prompt-tokens": str(sum(run.input_length for run in runs)),
        "x-generated-tokens": str(sum(len(run.generations) for run in runs)),
    }
