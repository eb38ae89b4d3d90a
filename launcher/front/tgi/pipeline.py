"""`/` and SageMaker's route for `inputs`, which answer as transformers' text-generation pipeline does.

They also take the spellings of SageMaker's other containers: a list of inputs from Hugging Face's inference
toolkit, and `stream` and `stop_sequences` among the parameters from DJL's Large Model Inference.
"""

from collections.abc import Sequence

from pydantic import Field, model_validator

from launcher.chat.messages import Items
from launcher.front.core.bodies import Document, Parameters
from launcher.front.core.callers import Caller
from launcher.front.core.errors import ApiError, invalid
from launcher.front.core.reply_writer import Reply, json_array, reply_cost, timing_headers, to_json
from launcher.front.core.run import Run
from launcher.front.core.service import Service
from launcher.front.core.validation import check_stops
from launcher.front.tgi.generate import (
    GenerateBody,
    best_first,
    generate_whole,
    model_header,
    read_body,
    stream,
    whole_reply,
)


class PipelineParameters(Parameters):
    stop_sequences: Items[str] = Field(default=[], description="Another name for `stop`.")
    stream: bool | None = Field(default=None, description="The same as `stream` beside `parameters`.")

    @model_validator(mode="after")
    def _agree_on_stops(self) -> "PipelineParameters":
        # Clients send an empty `stop` unasked.
        if self.stop and self.stop_sequences and set(self.stop) != set(self.stop_sequences):
            raise ValueError("`stop` and `stop_sequences` are one setting, and they differ: give only one")
        self.stop = self.stop or self.stop_sequences
        return self


class PipelineBody(GenerateBody):
    inputs: str | Items[str] = Field(  # type: ignore[assignment]
        description="A prompt, or a list of them. Each then gets the reply that it would get alone."
    )
    parameters: PipelineParameters = Field(default_factory=lambda: PipelineParameters(do_sample=True))

    advice = GenerateBody.advice | {"stop_sequences": "put it inside `parameters`"}

    @model_validator(mode="after")
    def _agree_on_streaming(self) -> "PipelineBody":
        if (inner := self.parameters.stream) is not None:
            if "stream" in self.model_fields_set and self.stream != inner:
                raise ValueError("`stream` and `parameters.stream` differ: give only one")
            self.stream = inner
        return self


async def generate_like_a_pipeline(service: Service, document: Document, reply: Reply) -> None:
    """In a list, and by default with the prompt in front."""
    body = await read_body(service, document, PipelineBody)
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = True
    check_stops("stop_sequences", body.parameters.stop_sequences, service.config)
    if not isinstance(body.inputs, str):
        await _generate_each(service, document.caller, body, body.inputs, reply)
    elif body.stream:
        await stream(service, document.caller, body, reply)
    else:
        content, headers = await generate_whole(service, document.caller, body)
        await reply.json_text(f"[{content}]", headers)


async def _generate_each(
    service: Service, caller: Caller, body: PipelineBody, prompts: Sequence[str], reply: Reply
) -> None:
    """They are queued together, and if one fails, all do."""
    if body.stream:
        raise invalid("a list of `inputs` cannot be streamed: send each alone, or leave out `stream`")
    if not prompts:
        raise invalid("`inputs` cannot be an empty list")
    if len(prompts) > (most := service.config.max_client_batch_size):
        cause = f"`inputs` has {len(prompts)} prompts, and --max-client-batch-size is {most}: split the list"
        raise ApiError(422, "batch size exceeded", cause)
    named = model_header(service, body)
    runs = await service.generate(caller, prompts, body.parameters)
    copies = body.parameters.best_of
    groups = [best_first(runs[first : first + copies]) for first in range(0, len(runs), copies)]

    def answer(prompt: str, group: Sequence[Run]) -> str:
        return to_json([whole_reply(body.model_copy(update={"inputs": prompt}), *group)])

    answers = await service.compute(reply_cost(runs), lambda: list(map(answer, prompts, groups)))
    await reply.json_parts(
        json_array(answers), timing_headers(service, [best for best, *_ in groups]) | named
    )
