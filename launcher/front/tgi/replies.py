"""The shapes of TGI's replies. They type the code that builds them and document the API."""

from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic reads only these


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class OutputToken(PrefillToken):
    special: bool


class Ending(TypedDict):
    finish_reason: str
    generated_tokens: int
    seed: int | None


class SequenceDetails(Ending):
    prefill: list[PrefillToken]
    tokens: list[OutputToken]
    top_tokens: NotRequired[list[list[OutputToken]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[list[BestOfSequence]]


class GenerateReply(TypedDict):
    generated_text: str
    details: NotRequired[Details]


PipelineReply = list[GenerateReply] | list[list[GenerateReply]]  # for one prompt, and for a list


class StreamDetails(Ending):
    input_length: int


class GenerateEvent(TypedDict):
    index: int
    token: OutputToken
    top_tokens: NotRequired[list[OutputToken]]
    generated_text: str | None
    details: StreamDetails | None


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_dtype: str
    model_device_type: str
    model_pipeline_tag: str
    max_batch_size: int
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: str | None
    docker_label: None
