"""Requests that the built-in front and TGI's router answer alike, each with its status and shape.

They suit the tiny Llama with prompts to 64 tokens in slots of 128.
"""

from typing import NamedTuple

from tests.support.http_shapes import (
    CHAT,
    CHAT_EVENT,
    COMPLETION,
    DETAILS,
    DONE,
    LAST_EVENT,
    LOGPROBS,
    MODELS,
    SPAN,
    STREAM_DETAILS,
    TEXT,
    TOKEN,
    TOKEN_EVENT,
    USAGE,
    Stream,
    chat_shape,
    error,
)


class Case(NamedTuple):
    path: str
    body: object  # None: a GET; bytes: sent as they are
    status: int
    shape: object  # None: TGI's router has no JSON to compare
    same_values: bool = True  # False: sampled without a seed, or in each server's own words


PROMPT = "The capital of France is"
LONG_PROMPT = "Paris lies on the Seine. " * 20
QUESTION = {"role": "user", "content": "Where is Paris?"}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Sun?", "parameters": CITY}}
LETTERS = {"type": "regex", "value": "qwxz"}


def generate(inputs=PROMPT, **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 6, **parameters}}


def chat(*messages, **fields):
    return {"messages": list(messages or [QUESTION]), "max_tokens": 6, "temperature": 0, **fields}


def complete(prompt=PROMPT, **fields):
    return {"prompt": prompt, "max_tokens": 6, "temperature": 0, **fields}


def detailed(body, same_values=True, **details):
    body["parameters"]["details"] = True
    return Case("/generate", body, 200, {**TEXT, "details": {**DETAILS, **details}}, same_values)


def refused(body, words, path="/generate", error_type="validation", same_values=True):
    return Case(path, body, 422, error(words, error_type), same_values)


CHATS = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
TOKENS = Stream(TOKEN_EVENT, LAST_EVENT)
CHAT_STREAM = Stream(CHAT_EVENT, DONE)
COMPLETION_STREAM = Stream(COMPLETION, {**COMPLETION, "usage": USAGE}, DONE)
COMPLETED = {**COMPLETION, "usage": USAGE}

GENERATING = {
    "greedy": Case("/generate", generate(), 200, TEXT),
    "no parameters": Case("/generate", {"inputs": PROMPT}, 200, TEXT, same_values=False),
    "to the end of the slot": detailed(generate(max_new_tokens=None)),
    "null parameters": Case("/generate", generate(seed=None, top_k=None, adapter_id=None), 200, TEXT),
    "full text": Case("/generate", generate(return_full_text=True), 200, TEXT),
    "details": detailed(generate()),
    "non-ASCII prompt": detailed(generate("Où est 東京? 🗼")),
    "prompt logprobs": detailed(
        generate(decoder_input_details=True), prefill=[{"id": int, "text": str, "logprob": float | None}]
    ),
    "top tokens": detailed(generate(top_n_tokens=3), top_tokens=[[TOKEN]]),
    "truncation": detailed(generate(LONG_PROMPT, truncate=10)),
    "seed": detailed(generate(do_sample=True, seed=7), seed=7),
    "largest seed": detailed(generate(do_sample=True, seed=2**64 - 1), seed=2**64 - 1),
    "seed without sampling": detailed(generate(seed=7, temperature=1.0)),
    "temperature": detailed(generate(temperature=2, seed=7), seed=7),
    "filters": detailed(generate(top_k=20, top_p=0.8, typical_p=0.9, seed=7), seed=7),
    "penalties": detailed(generate(max_new_tokens=40, repetition_penalty=0.5, frequency_penalty=0.5)),
    "watermark": detailed(generate(watermark=True)),
    "stop": detailed(generate(grammar=LETTERS, stop=["wx"]), finish_reason="stop_sequence"),
    "regular expression": detailed(generate(grammar=LETTERS), finish_reason="eos_token"),
    "schema": detailed(generate(max_new_tokens=60, grammar={"type": "json", "value": CITY}), False),
    "named schema": detailed(
        generate(max_new_tokens=60, grammar={"type": "json_schema", "value": {"name": "a", "schema": CITY}}),
        False,
    ),
    "best of two": detailed(
        generate(best_of=2, do_sample=True),
        False,
        seed=int,
        best_of_sequences=[{**TEXT, **DETAILS, "seed": int}],
    ),
    "stream": Case("/generate_stream", generate(), 200, TOKENS),
    "stream with details": Case(
        "/generate_stream",
        generate(details=True, top_n_tokens=2, return_full_text=True),
        200,
        Stream(
            {**TOKEN_EVENT, "top_tokens": [TOKEN]},
            {**LAST_EVENT, "top_tokens": [TOKEN], "details": STREAM_DETAILS},
        ),
    ),
    "root": Case("/", generate(), 200, [TEXT]),
    "root without the prompt": Case("/", generate(return_full_text=False), 200, [TEXT]),
    "root stream": Case("/", {**generate(), "stream": True}, 200, TOKENS),
    "tokenize": Case("/tokenize", {"inputs": "Où est 東京? 🗼 Paris"}, 200, [SPAN]),
}

OPENAI_STYLE = {
    "chat": Case(CHATS, chat(), 200, CHAT),
    "chat names a model": Case(CHATS, chat(model="tgi", user="u", n=1), 200, CHAT),
    "chat samples": Case(CHATS, chat(temperature=0.9, top_p=0.9, seed=3, frequency_penalty=1), 200, CHAT),
    "chat in chunks": Case(
        CHATS,
        chat(
            {"role": "system", "content": "Hi"},
            {"role": "user", "content": [{"type": "text", "text": "Eh"}] * 2},
        ),
        200,
        CHAT,
    ),
    "chat continues": Case(CHATS, chat(QUESTION, {"role": "assistant", "content": "Paris is"}), 200, CHAT),
    "chat limit's new name": Case(
        CHATS, {"messages": [QUESTION], "max_completion_tokens": 3, "seed": 1}, 200, CHAT
    ),
    "chat logprobs": Case(CHATS, chat(logprobs=True, top_logprobs=2), 200, chat_shape(logprobs=LOGPROBS)),
    "chat format": Case(CHATS, chat(response_format=LETTERS), 200, chat_shape(finish_reason="stop")),
    "chat declines tools": Case(CHATS, chat(tools=[WEATHER], tool_choice="none"), 200, CHAT),
    "chat stream": Case(CHATS, chat(stream=True), 200, CHAT_STREAM),
    "chat stream with usage": Case(
        CHATS,
        chat(stream=True, stream_options={"include_usage": True}),
        200,
        Stream(CHAT_EVENT, {**CHAT_EVENT, "choices": [], "usage": USAGE}, DONE),
    ),
    "chat tokenize": Case(
        "/chat_tokenize", chat(), 200, {"tokenize_response": [SPAN], "templated_text": str}
    ),
    "completion": Case(COMPLETIONS, complete(), 200, COMPLETED),
    "completion samples": Case(
        COMPLETIONS, complete(temperature=0.9, seed=3, repetition_penalty=1.3), 200, COMPLETED
    ),
    "three completions": Case(COMPLETIONS, complete([PROMPT, "Once", "A shard"]), 200, COMPLETED),
    "completion stream": Case(COMPLETIONS, complete(stream=True), 200, COMPLETION_STREAM),
    "models": Case("/v1/models", None, 200, MODELS),
}

SAGEMAKER = {
    "ping": Case("/ping", None, 200, None),
    "health": Case("/health", None, 200, None),
    "root health": Case("/", None, 200, None),
    "invoke generate": Case("/invocations", generate(), 200, [TEXT]),
    "invoke generate stream": Case("/invocations", {**generate(), "stream": True}, 200, TOKENS),
    "invoke chat": Case("/invocations", chat(), 200, CHAT),
    "invoke chat stream": Case("/invocations", chat(stream=True), 200, CHAT_STREAM),
    "invoke completion": Case("/invocations", complete(), 200, COMPLETED),
    "invoke completion stream": Case("/invocations", complete(stream=True), 200, COMPLETION_STREAM),
}

INVALID = {
    "empty prompt": refused(generate(""), "`inputs` cannot be empty"),
    "long prompt": refused(generate("q" * 64), "must have less than 64 tokens. Given: 65"),
    "too many tokens": refused(
        generate("q", max_new_tokens=127), "must be <= 128. Given: 2 `inputs` tokens and 127"
    ),
    "no new tokens": refused(generate(max_new_tokens=0), "`max_new_tokens` must be strictly positive"),
    "zero temperature": refused(generate(temperature=0), "`temperature` must be strictly positive"),
    "temperature that rounds to zero": refused(generate(temperature=1e-50), "`temperature` must be"),
    "zero top_k": refused(generate(top_k=0), "`top_k` must be strictly positive"),
    "top_p of one": refused(generate(top_p=1), "`top_p` must be > 0.0 and < 1.0"),
    "zero typical_p": refused(generate(typical_p=0), "`typical_p` must be > 0.0"),
    "negative repetition penalty": refused(generate(repetition_penalty=-1), "`repetition_penalty` must be"),
    "large frequency penalty": refused(generate(frequency_penalty=2.5), "`frequency_penalty` must be"),
    "five stops": refused(generate(stop=list("abcde")), "up to 4 stop sequences. Given: 5"),
    "six top tokens": refused(generate(top_n_tokens=6), "<= 5. Given: 6"),
    "zero truncate": refused(generate(truncate=0), "`truncate` must be strictly positive"),
    "large truncate": refused(generate(truncate=65), "less than 64. Given: 65"),
    "greedy best of": refused(generate(best_of=2), "you must use sampling"),
    "seeded best of": refused(generate(best_of=2, do_sample=True, seed=1), "`seed` must not be set"),
    "best of three": refused(generate(best_of=3, do_sample=True), "<= 2. Given: 3"),
    "schema is not JSON": refused(
        generate(grammar={"type": "json", "value": "{"}), "not valid", same_values=False
    ),
    "schema is not valid": refused(
        generate(grammar={"type": "json", "value": {"type": "bird"}}), "", same_values=False
    ),
    "stream refuses in an event": Case(
        "/generate_stream", generate(""), 200, Stream(error("cannot be empty"))
    ),
    "streamed best of": Case("/generate_stream", generate(best_of=2), 200, Stream(error("when streaming"))),
    "streamed prompt logprobs": Case(
        "/generate_stream", generate(decoder_input_details=True), 200, Stream(error("when streaming"))
    ),
    "chat too long": refused(chat(max_tokens=128), "must be <= 128", CHATS),
    "unknown tool": refused(chat(tools=[WEATHER], tool_choice="rain"), "rain not found", CHATS, "tool_error"),
    "tools and a format": refused(
        chat(tools=[WEATHER], response_format=LETTERS), "exclusive", CHATS, "tool_error"
    ),
    "suffix": refused(complete(suffix="."), "Suffix", COMPLETIONS, "suffix not supported", same_values=False),
    "33 prompts": refused(complete(["a"] * 33), "batch size of 32", COMPLETIONS, "batch size exceeded"),
    "no prompts": Case(COMPLETIONS, complete([]), 422, None),
    "no messages": Case(CHATS, {"max_tokens": 1}, 422, None),
    "no inputs": Case("/generate", {"input": PROMPT}, 422, None),
    "invoke nothing known": Case("/invocations", {"input": PROMPT}, 422, None),
    "number for a prompt": Case("/generate", {"inputs": 7}, 422, None),
    "text for a number": Case("/generate", generate(max_new_tokens="6"), 422, None),
    "negative seed": Case("/generate", generate(seed=-1), 422, None),
    "huge seed": Case("/generate", generate(seed=2**64), 422, None),
    "unknown grammar": Case("/generate", generate(grammar={"type": "bnf", "value": "a"}), 422, None),
    "broken JSON": Case("/generate", b'{"inputs": ', 400, None),
    "NaN": Case("/generate", b'{"inputs": "a", "parameters": {"top_p": NaN}}', 400, None),
    "half a surrogate pair": Case("/generate", b'{"inputs": "\\ud83d"}', 400, None),
    "not UTF-8": Case("/generate", b'{"inputs": "\xe9"}', 400, None),
    "oversized body": Case("/generate", generate("a" * 2_000_000), 413, None),
    "wrong method": Case("/generate", None, 405, None),
    "wrong path": Case("/v1/embeddings", generate(), 404, None),
}

CASES = {**GENERATING, **OPENAI_STYLE, **SAGEMAKER, **INVALID}
