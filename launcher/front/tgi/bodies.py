"""The request body of TGI's own routes."""
# ruff: noqa: RUF012 (this is a pydantic model, which ruff cannot see from here)

from pydantic import ConfigDict, Field

from launcher.front.core.bodies import Body, Parameters
from launcher.front.core.callers import IDENTIFYING_KEYS


class GenerateBody(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}}]}
    )

    inputs: str
    parameters: Parameters = Field(default_factory=lambda: Parameters(do_sample=True))
    stream: bool = Field(
        default=False, description="On `/` and `/invocations`, reply with server-sent events."
    )

    ignored = IDENTIFYING_KEYS | {"model", "options"}
    advice = {
        **dict.fromkeys(Parameters.model_fields, "put it inside `parameters`"),
        **dict.fromkeys(["input", "prompt", "text", "text_inputs"], "the prompt goes in `inputs`"),
        "messages": "send chats to /v1/chat/completions",
    }
