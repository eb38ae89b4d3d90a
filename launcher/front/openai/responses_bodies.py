"""The request body of /v1/responses, and the chat that it comes down to."""
# ruff: noqa: RUF012 (these are pydantic models, which ruff cannot see from here)

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from launcher.chat.messages import Items, Name, Part
from launcher.chat.templates import Json
from launcher.front.core.bodies import Body, Count, parse
from launcher.front.openai.answer_formats import ResponseFormat
from launcher.front.openai.bodies import ChatBody, Function, FunctionName, OpenAiBody
from launcher.limits import MAX_MESSAGES, MAX_PAST_CALLS, MAX_TOOLS

_LOGPROBS = "message.output_text.logprobs"
_STATELESS = "this server keeps no responses, so send the whole conversation in `input`"
# These mean here what they mean in a chat, whose body checks them.
_AS_IN_CHAT = {
    "chat_template_kwargs", "frequency_penalty", "ignore_eos", "logit_bias", "min_p", "min_tokens", "model",
    "parallel_tool_calls", "presence_penalty", "repetition_penalty", "seed", "stop", "stop_token_ids",
    "stream", "temperature", "top_k", "top_logprobs", "top_p",
}  # fmt: skip


class TextPart(Part):
    type: str
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, part: object) -> object:
        kinds = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
        if isinstance(part, dict) and (kind := part.get("type", "text")) not in kinds:
            raise ValueError(f"`{kind}` content is not supported: this server reads only text")
        return part


def _text(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class MessageItem(Part):
    role: Name
    content: str | Items[TextPart]


class CallItem(Part):
    call_id: Name
    name: Name
    arguments: str


class ResultItem(Part):
    call_id: Name
    output: str | Items[TextPart]


class ReasoningItem(Part):
    content: Items[TextPart] | None = None
    summary: Items[TextPart] = []


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="Item must be a message, function_call, function_call_output or reasoning",
    ),
]


class FunctionTool(Function):
    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _refuse_hosted_tools(cls, tool: object) -> object:
        if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
            raise ValueError(
                f"a `{kind}` tool is not supported: this server runs no tools, so use `function`"
            )
        return tool


class TextOptions(Body):
    format: ResponseFormat | None = None

    neutral = {"verbosity": ("medium",)}


class ResponsesBody(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 20}]})

    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=MAX_MESSAGES + MAX_PAST_CALLS)]
    instructions: str | None = None
    max_output_tokens: Annotated[Count, Field(gt=0)] | None = None
    text: TextOptions = TextOptions()
    tools: Items[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | FunctionName = "auto"
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    metadata: dict[str, Any] = {}

    ignored = OpenAiBody.ignored | _AS_IN_CHAT
    neutral = {
        "background": (False,),
        "reasoning": ({},),
        "store": (False,),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_usage": True}),
        "truncation": ("disabled",),
    }
    advice = {
        **dict.fromkeys(["background", "conversation", "previous_response_id", "store"], _STATELESS),
        "adapter_id": OpenAiBody.advice["adapter_id"],
        "max_tokens": "use `max_output_tokens`",
        "messages": "use `input`",
        "reasoning": "pass the model's own settings in `chat_template_kwargs`",
        "response_format": "use `text.format`",
    }

    def as_chat(self, document: Json) -> ChatBody:
        """`document` is the JSON that this body was read from."""
        choice = self.tool_choice
        chat = {
            **{key: value for key, value in document.items() if key in _AS_IN_CHAT},
            "messages": self._messages(),
            "continue_final_message": False,
            "max_tokens": self.max_output_tokens,
            "logprobs": _LOGPROBS in self.include,
            "response_format": self.text.format,
            "tools": [{"type": "function", "function": tool} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": choice},
        }
        return parse(ChatBody, chat)

    def _messages(self) -> list[Json]:
        """The thinking, words and calls of one reply are separate items here, and one message in a chat."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def reply_without(*keys: str) -> Json:
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, keys)):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            if isinstance(item, ReasoningItem):
                reply = reply_without("reasoning_content", "content", "tool_calls")
                reply["reasoning_content"] = _text(item.content or item.summary)
            elif isinstance(item, CallItem):
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                reply_without().setdefault("tool_calls", []).append(call)
            elif isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif item.role == "assistant":
                reply_without("content")["content"] = _text(item.content)
            else:
                messages.append({"role": item.role, "content": _text(item.content)})
        return messages
