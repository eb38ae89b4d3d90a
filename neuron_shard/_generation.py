"""From prompts and chats to the bodies of OpenAI's routes, and from their replies to outputs."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, NamedTuple

from launcher.client.dispatch import Call, Event
from launcher.client.order import sort_key
from neuron_shard._adapters import Adapters, NameOf
from neuron_shard._session import Session, collected, encoded, refusal
from neuron_shard.outputs import CompletionOutput, Logprob, RequestOutput, StreamOutput
from neuron_shard.params import SamplingParams

Json = dict[str, Any]
_COMPLETIONS, _CHATS = "/v1/completions", "/v1/chat/completions"
_ONE_MODEL = "An LLM has one model: choose an adapter with `lora_request`"


class Ask(NamedTuple):
    number: int
    path: str
    body: Json
    params: SamplingParams
    lora_request: object


def completion_asks(prompts: Any, params: Any, adapters: Any) -> Iterator[Ask]:
    is_ids = isinstance(prompts, list) and prompts and isinstance(prompts[0], Integral)
    each_prompt = [prompts] if isinstance(prompts, str | bytes | Mapping) or is_ids else prompts
    for number, prompt, own, adapter in _paired(each_prompt, params, adapters):
        if isinstance(prompt, Mapping) and set(prompt) in ({"prompt"}, {"prompt_token_ids"}):
            [prompt] = prompt.values()
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        is_ids = isinstance(prompt, list | tuple) and all(isinstance(each, Integral) for each in prompt)
        if not (is_ids or isinstance(prompt, str)):
            fix = 'give a str or {"prompt_token_ids": [...]}. Messages go to `chat`'
            raise refusal(number, f"a {type(prompt).__name__} of this form is not a prompt: {fix}")
        counts = [count for count in (own.logprobs, own.prompt_logprobs) if count is not None]
        asked = {"logprobs": max(counts, default=None), "echo": own.prompt_logprobs is not None}
        yield Ask(number, _COMPLETIONS, {**asked, **own._body(), "prompt": prompt}, own, adapter)


def chat_asks(messages: Any, params: Any, adapters: Any, options: Json) -> Iterator[Ask]:
    if isinstance(messages, str | Mapping):
        raise refusal(None, 'A chat is a list of messages, such as [{"role": "user", "content": "Hello"}]')
    first = list(itertools.islice(rest := iter(messages), 1))
    chats: Iterable[Any] = itertools.chain(first, rest)
    if first and (isinstance(first[0], Mapping) or hasattr(first[0], "role")):
        chats = [list(chats)]
    if "model" in options:
        raise refusal(None, _ONE_MODEL)
    if "max_completion_tokens" in options:  # or it would disagree with the default of SamplingParams
        options.setdefault("max_tokens", options["max_completion_tokens"])
    given = {key: value for key, value in options.items() if value is not None}
    for number, chat, own, adapter in _paired(chats, params, adapters):
        if own.prompt_logprobs is not None:
            raise refusal(
                number, "`prompt_logprobs` is for `generate`: give it the chat's `prompt_token_ids`"
            )
        asked = {"logprobs": own.logprobs is not None, "top_logprobs": own.logprobs}
        yield Ask(number, _CHATS, {**asked, **own._body(), **given, "messages": chat}, own, adapter)


def answer(
    session: Session, adapters: Adapters, asks: Iterable[Ask], shows_progress: bool
) -> list[RequestOutput]:
    def outputs(calls: list[Call[Ask]]) -> Generator[tuple[int, RequestOutput], None, None]:
        with closing(session.outcomes(calls)) as outcomes:
            for ask, outcome in outcomes:
                if not isinstance(outcome, Event) and outcome.status != 200:
                    raise refusal(ask.number, outcome.message)
                yield ask.number, _request_output(ask, outcome.value)

    with adapters.for_call() as name_of:
        calls = [_call(ask, name_of, is_stream=False) for ask in asks]
        calls.sort(key=lambda call: sort_key(call.path, call.key.body))
        return collected("Generating", outputs(calls), len(calls), shows_progress)


def stream(session: Session, adapters: Adapters, asks: Iterable[Ask]) -> Generator[StreamOutput, None, None]:
    def calls(name_of: NameOf) -> Iterator[Call[Ask]]:
        for ask in asks:
            if ask.params.prompt_logprobs is not None:
                raise refusal(ask.number, "a stream has no `prompt_logprobs`: use `generate`")
            yield _call(ask, name_of, is_stream=True)

    with adapters.for_call() as name_of, closing(session.outcomes(calls(name_of))) as outcomes:
        for ask, outcome in outcomes:
            if isinstance(outcome, Event):
                for choice in outcome.value["choices"]:
                    yield StreamOutput(**vars(_completion(choice, ask.params)), prompt_index=ask.number)
            elif outcome.status != 200:
                raise refusal(ask.number, outcome.message)


def _call(ask: Ask, name_of: NameOf, is_stream: bool) -> Call[Ask]:
    if ask.body.get("stream") and not is_stream:
        raise refusal(None, "This method returns whole results: use `stream` or `stream_chat`")
    ask.body.update(model=name_of(ask.lora_request, ask.number), stream=is_stream)
    return Call(ask, ask.path, encoded(ask.body, ask.number), is_stream)


def _paired(
    inputs: Iterable[Any], params: Any, adapters: Any
) -> Iterator[tuple[int, Any, SamplingParams, Any]]:
    """Each input with its number, its parameters and its adapter."""
    columns = {"sampling_params": params, "lora_request": adapters}
    lists = {name: each for name, each in columns.items() if isinstance(each, list | tuple)}
    if lists:
        inputs = list(inputs)
        for name, each in lists.items():
            if len(each) != len(inputs):
                cause = f"There are {len(inputs)} inputs and {len(each)} of `{name}`"
                raise refusal(None, f"{cause}: give one for all, or one for each")
    for number, each in enumerate(inputs):
        own, adapter = (column[number] if name in lists else column for name, column in columns.items())
        own = SamplingParams() if own is None else own
        if not isinstance(own, SamplingParams):
            raise refusal(None, f"`sampling_params` must be neuron_shard's SamplingParams, not {type(own)}")
        if "model" in own.extra_body:
            raise refusal(None, _ONE_MODEL)
        yield number, each, own, adapter


def _request_output(ask: Ask, reply: Json) -> RequestOutput:
    choices, given = reply["choices"], ask.body.get("prompt")
    ids = reply.get("prompt_token_ids") or choices[0]["prompt_token_ids"]
    of_prompt = None
    if (count := ask.params.prompt_logprobs) is not None:
        of_prompt = [each and _ranked(each, count) for each in choices[0]["logprobs_by_id"][: len(ids)]]
        for choice in choices:  # `echo` has put the prompt first
            start = [*choice["logprobs"]["text_offset"], len(choice["text"])][len(ids)]
            choice |= {"text": choice["text"][start:], "logprobs_by_id": choice["logprobs_by_id"][len(ids) :]}
    return RequestOutput(
        request_id=str(ask.number),
        prompt=reply.get("prompt_text", given if isinstance(given, str) else None),
        prompt_token_ids=ids,
        outputs=[_completion(choice, ask.params) for choice in choices],
        prompt_logprobs=of_prompt,
        num_cached_tokens=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def _completion(choice: Json, params: SamplingParams) -> CompletionOutput:
    message = choice.get("message") or choice.get("delta") or {}
    output = CompletionOutput(
        index=choice["index"],
        text=choice.get("text") or message.get("content") or "",
        token_ids=choice["token_ids"],
        finish_reason=choice["finish_reason"] or None,
        reasoning=message.get("reasoning_content", ""),
        tool_calls=message.get("tool_calls", []),
    )
    if params.logprobs is not None:
        output.logprobs = [_ranked(each or {}, params.logprobs) for each in choice["logprobs_by_id"]]
        chosen = zip(output.token_ids, output.logprobs, strict=True)
        output.cumulative_logprob = sum(ranked[token].logprob for token, ranked in chosen if token in ranked)
    return output


def _ranked(by_id: Json, most: int) -> dict[int, Logprob]:
    """The chosen token comes first. There may be more alternatives, for the prompt's sake or the output's."""
    entries: Sequence[tuple[str, Json]] = list(by_id.items())
    kept = [*entries[:1], *(entry for entry in entries[1:] if entry[1]["rank"] <= most)]
    return {int(token): Logprob(**fields) for token, fields in kept}
