"""The keys that the bodies of OpenAI's and Anthropic's routes share, and the parameters that they mean."""
# ruff: noqa: RUF012 (these are pydantic models, which ruff cannot see from here)

from typing import Annotated

from pydantic import Field, field_validator

from launcher.chat.messages import Items, Name
from launcher.front.core.bodies import Body, Count, Options
from launcher.front.core.callers import IDENTIFYING_KEYS
from launcher.front.core.served_model import ServedModel
from launcher.limits import MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS

Bias = Annotated[float, Field(ge=-100, le=100)]

_FOR_PROVIDERS = {  # hints on billing, caching and speed
    "client_metadata", "prediction", "priority", "prompt_cache_options", "prompt_cache_retention",
    "request_id", "service_tier", "verbosity",
}  # fmt: skip
_FOR_PROXIES = {"drop_params", "max_retries", "num_retries", "timeout"}  # which LiteLLM passes on


class SampledBody(Body):
    model: Name | None = Field(
        default=None, description="The model or an adapter. Without adapters, any name."
    )
    temperature: float | None = Field(default=None, description="0 decodes greedily.")
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31, description="0 and -1 turn it off.")
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="-1 draws a random one.")
    stream: bool = False
    presence_penalty: float = Field(
        default=0, ge=-2, le=2, description="Taken from the logit of each token that the output already has."
    )
    min_p: float | None = Field(default=None, ge=0, le=1)
    logit_bias: dict[str, Bias] = Field(default={}, description="Added to the logits of these token ids.")
    min_tokens: Count = Field(default=0, description="Nothing ends the output before so many tokens.")
    stop_token_ids: Items[Count] = Field(default=[], max_length=MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False

    ignored = IDENTIFYING_KEYS | _FOR_PROVIDERS | _FOR_PROXIES
    advice = {"adapter_id": "name the adapter in `model`"}

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_biased_ids(cls, biases: object) -> object:
        if isinstance(biases, dict):
            if len(biases) > MAX_LOGIT_BIASES:
                raise ValueError(f"at most {MAX_LOGIT_BIASES} tokens may have a bias, not {len(biases)}")
            for key in biases:
                if not (key.isascii() and key.isdigit() and len(key) < 10):
                    raise ValueError(f"`{key[:100]}` is not a token id")
        return {} if biases == [] else biases

    def options(self, model: ServedModel) -> Options:
        """With the model's defaults for what the client left out, and the adapter that it named."""
        adapter = model.adapter(self.model)
        unset = {
            name: value
            for name, value in model.texts(adapter).defaults.items()
            if name not in self.model_fields_set
        }
        options = self.model_copy(update=unset).parameters()
        options.adapter_id = adapter
        return options

    def parameters(self) -> Options:
        """Each API adds what it spells in its own way: the limit of tokens, the stops and the grammar."""
        # At temperature 0 a filter would turn sampling back on, and none changes the likeliest token.
        sampled = self.temperature != 0
        return Options(
            do_sample=sampled,
            temperature=self.temperature if sampled else None,
            top_p=self.top_p if sampled and self.top_p != 1 else None,
            top_k=self.top_k if sampled and self.top_k not in (0, -1) else None,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed is None or self.seed == -1 else self.seed % 2**64,
            presence_penalty=self.presence_penalty,
            min_p=self.min_p if sampled and self.min_p else 0,
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
            min_tokens=self.min_tokens,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )
