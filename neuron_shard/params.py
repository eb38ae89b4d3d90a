"""What a caller passes, under vLLM's names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]


Prompt = str | TextPrompt | TokensPrompt
Message = Mapping[str, Any]  # as in OpenAI's chats


class StructuredOutputsParams(TypedDict, total=False):
    """One of these."""

    json: str | Mapping[str, Any]  # a JSON schema
    json_object: bool
    regex: str
    choice: Sequence[str]
    grammar: str


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in a folder, which is loaded when it is first used. It needs `enable_lora=True`."""

    lora_name: str
    lora_int_id: int  # only holds vLLM's place: the name and the path tell adapters apart
    lora_path: str | os.PathLike[str]


@dataclass(kw_only=True)
class SamplingParams:
    """The options of /v1/completions and /v1/chat/completions, which check them.

    None leaves the choice to the server: temperature 1 and no filter, unless `generation_defaults` is set.
    """

    n: int = 1
    max_tokens: int | None = 16  # lowered to what `max_total_tokens` leaves, which is also what None means
    min_tokens: int = 0
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to give beside each token
    prompt_logprobs: int | None = None  # the same for the prompt, in `generate`
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # any other key of those routes

    def _body(self) -> dict[str, Any]:
        """Less the logprobs, which each route spells in its own way."""
        own = ("logprobs", "prompt_logprobs", "extra_body")
        body = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in own}
        if self.logit_bias:
            body["logit_bias"] = {str(token): bias for token, bias in self.logit_bias.items()}
        return {**body, "return_token_ids": True, "fit_max_tokens": True, **self.extra_body}
