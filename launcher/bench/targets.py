"""What a benchmark can be aimed at. A target runs one request and says when each token arrived."""

import http.client
import json
import queue
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from launcher.batcher import Batcher
from launcher.bench.workload import Workload
from shard.types import Generation, Request, SetupError
from shard.wire.client import ShardClient, ShardError

_SILENCE_SECONDS = 600  # a request may wait this long in a queue
_SMALLER = "see the server's log, or lower --prompt-tokens, --new-tokens or --concurrency"
_FIXES = {
    401: "pass the server's --api-key",
    **dict.fromkeys([404, 405], "give --url the root of a server with TGI's HTTP API"),
}


class Answer(NamedTuple):
    times: list[float]  # when each token arrived
    text: str


class Endpoint(Protocol):
    description: dict[str, Any]

    def answer(self, request: Request) -> Answer: ...

    def token_times(self, request: Request) -> list[float]:
        return self.answer(request).times


class ShardTarget(Endpoint):
    def __init__(self, batcher: Batcher, description: dict[str, Any]) -> None:
        self._batcher = batcher
        self.description = description

    def answer(self, request: Request) -> Answer:
        times: list[float] = []
        ending: queue.SimpleQueue[tuple[object, str]] = queue.SimpleQueue()

        def note(event: Generation | ShardError) -> None:
            times.append(time.perf_counter())
            if isinstance(event, ShardError):
                ending.put((event, ""))
            elif event.generated_text:
                ending.put((event.error, event.generated_text.text))

        self._batcher.submit(request, note)
        error, text = ending.get()
        if error:
            raise SetupError(f"A request failed: {error}", _SMALLER)
        return Answer(times, text)


@contextmanager
def shard_target(socket_path: str, workload: Workload) -> Iterator[ShardTarget]:
    with ShardClient(socket_path) as client:
        try:
            limits, info = client.limits(), client.info()
        except ShardError as error:
            raise SetupError(
                str(error),
                "start `neuron-shard serve --router none`, name its --shard-uds-path, or pass --url",
            ) from None
        total = workload.prompt_tokens + workload.new_tokens
        if workload.prompt_tokens > limits.max_input_tokens or total > limits.max_total_tokens:
            raise SetupError(
                f"The shard takes prompts to {limits.max_input_tokens} tokens and {limits.max_total_tokens} "
                f"in all, not {workload.prompt_tokens} and {total}",
                "lower --prompt-tokens or --new-tokens or, for a chat, --system-tokens or --turns",
            )
        with Batcher(client, limits) as batcher:
            yield ShardTarget(batcher, {"socket": socket_path, **info._asdict(), **limits._asdict()})


class HttpTarget(Endpoint):
    """TGI's streaming API. It cannot ignore EOS, so a request may end early."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https") or parts.username or parts.query:
            raise SetupError("--url is not a plain HTTP address", "give one such as http://127.0.0.1:3000")
        self._connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._path = parts.path.rstrip("/")
        if not self._path.endswith(("/generate_stream", "/invocations")):
            self._path = self._path.removesuffix("/generate").removesuffix("/v1") + "/generate_stream"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._url = f"{parts.scheme}://{parts.netloc}{self._path}"
        self.description: dict[str, Any] = {"url": self._url}

    def answer(self, request: Request) -> Answer:
        try:
            with closing(self._connect(self._host, self._port, timeout=_SILENCE_SECONDS)) as connection:
                connection.request("POST", self._path, json.dumps(_body(request)), self._headers)
                return self._read(connection.getresponse())
        except (OSError, http.client.HTTPException) as error:
            raise SetupError(f"No answer from {self._url}: {error}", "check --url and the server") from None

    def _read(self, response: http.client.HTTPResponse) -> Answer:
        if response.status != 200:
            cause = f"{self._url} answered {response.status} {response.read(300).decode(errors='replace')}"
            raise SetupError(cause.strip(), _FIXES.get(response.status, _SMALLER))
        times, last = [], b""
        for line in response:
            if line.startswith(b"data:"):
                times.append(time.perf_counter())
                last = line
        # Only the last event is parsed, to leave the CPU to a server on the same host.
        try:
            ending = dict(json.loads(last.removeprefix(b"data:")))
        except (ValueError, TypeError):
            raise SetupError(f"{self._url} did not stream TGI's events", "check --url") from None
        if ending.get("generated_text") is None:
            raise SetupError(f"A request failed: {ending.get('error', 'its stream ended early')}", _SMALLER)
        return Answer(times, str(ending["generated_text"]))


def _body(request: Request) -> dict[str, Any]:
    sampling = request.sampling
    parameters: dict[str, Any] = {
        "max_new_tokens": request.max_new_tokens,
        "truncate": request.truncate or None,
    }
    if sampling.is_random:
        parameters |= {
            "do_sample": True,
            "seed": sampling.seed,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or None,
            "top_p": sampling.top_p,
            "repetition_penalty": sampling.repetition_penalty,
        }
    return {"inputs": request.inputs, "parameters": parameters, "stream": True}
