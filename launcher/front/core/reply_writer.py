"""The way back to one client, and the headers and values that the replies of every API have.

It speaks ASGI directly, so that a streamed token costs little but a write.
"""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

import pydantic_core
from starlette.datastructures import Headers
from starlette.types import Scope, Send

from launcher.front.core.errors import ApiError
from launcher.front.core.memory_budget import Reserve
from launcher.front.core.request_ids import request_id
from launcher.front.core.run import Run
from launcher.front.core.service import Service
from shard.types import Token

_WRITE_BYTES = 65_536

Event = Mapping[str, object]


def to_json(content: object) -> str:
    """ASCII only: some clients split a stream at every Unicode line separator."""
    text = pydantic_core.to_json(content).decode()  # far faster and leaner than `json`, but it cannot escape
    if text.isascii():
        return text
    # Escaped as one string, less what that did to its own quotes and backslashes. JSON holds no NUL.
    return json.dumps(text)[1:-1].replace("\\\\", "\0").replace('\\"', '"').replace("\0", "\\")


def json_array(items: Iterable[str]) -> list[str]:
    """For `json_parts`, from each item's JSON."""
    parts = [part for item in items for part in (",", item)]
    return ["[", *parts[1:], "]"]


def _named(events: Iterable[Event]) -> str:
    return "".join([f"event: {each['type']}\ndata: {to_json(each)}\n\n" for each in events])


class Reply:
    """A plain reply or a stream of events. A write waits until the client has room for it."""

    def __init__(self, request: Scope, send: Send, reserve: Reserve = lambda _: None) -> None:
        self._request = request
        self.reserve = reserve
        self.is_settled = False  # a plain reply has begun, so it is too late for an error
        self.pulse: Callable[[], Awaitable[None]] | None = None  # sends an event that says nothing
        self._send = send
        self._streaming = False
        self._openai = False
        self._failure_event: Callable[[ApiError], Event] | None = None
        self._planned: tuple[Mapping[str, str], str] | None = None  # a stream's headers and first events
        self._opening = asyncio.Lock()
        self._quiet = True

    async def json(
        self, content: object, headers: Mapping[str, str] | None = None, status: int = 200
    ) -> None:
        await self.json_text(to_json(content), headers, status)

    async def json_text(self, text: str, headers: Mapping[str, str] | None = None, status: int = 200) -> None:
        await self.json_parts([text], headers, status)

    async def json_parts(
        self, parts: Sequence[str], headers: Mapping[str, str] | None = None, status: int = 200
    ) -> None:
        """Long parts are never joined, which would take their memory twice."""
        self.is_settled = True
        left = sum(map(len, parts))
        await self._start(status, "application/json", {"content-length": str(left), **(headers or {})})
        for text in parts if left > _WRITE_BYTES else ["".join(parts)]:
            for start in range(0, len(text), _WRITE_BYTES):
                piece = text[start : start + _WRITE_BYTES]
                left -= len(piece)
                await self._write(piece, more=left > 0)

    async def start_stream(self, headers: Mapping[str, str]) -> None:
        """From here on the status is 200, and an error is an event."""
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._start(200, "text/event-stream", {**unbuffered, **headers})
        self._streaming = True

    def plan_stream(self, headers: Mapping[str, str]) -> None:
        """As OpenAI's. It starts with its first event, so that an error before that has its own status."""
        self._planned, self._openai = (headers, ""), True

    def plan_named_stream(
        self, headers: Mapping[str, str], opening: Iterable[Event], failure_event: Callable[[ApiError], Event]
    ) -> None:
        """For `named_events`, the first of which follow `opening`. `failure_event` makes an error's."""
        self._planned, self._failure_event = (headers, _named(opening)), failure_event

    def named_events(self, events: Iterable[Event]) -> Awaitable[None]:
        """Each is named by its `type`."""
        return self._stream(_named(events))

    def events(self, events: Iterable[object]) -> Awaitable[None]:
        return self._stream("".join([f"data: {to_json(event)}\n\n" for event in events]))

    async def keep_alive(self) -> None:
        """Keeps proxies from closing a stream that has been silent since the last call."""
        if self._streaming and self._quiet and self.pulse:
            await self.pulse()  # clients that time the gaps between events do not count comments
        elif (self._streaming or self._planned) and self._quiet:
            await self._stream(":\n\n")
        self._quiet = True

    async def fail(self, error: ApiError) -> None:
        if not self._streaming:
            challenge = {"www-authenticate": "Bearer"} if error.status == 401 else None
            body = error.body_for(self._request, request_id.get())
            await self.json(body, challenge, error.status_for(self._request))
        elif self._failure_event:
            await self.named_events([self._failure_event(error)])
        elif self._openai:
            await self.events([{"error": {"message": str(error), "http_status_code": error.status}}])
        else:
            await self.events([error.body()])

    async def finish(self) -> None:
        if self._streaming:
            self._streaming = False
            await self._write("data: [DONE]\n\n" if self._openai else "", more=False)

    def _stream(self, text: str) -> Awaitable[None]:
        self._quiet &= not text
        return self._start_as_planned(text) if self._planned else self._write(text)

    async def _start_as_planned(self, text: str) -> None:
        async with self._opening:  # each choice writes from a task of its own
            if self._planned:
                headers, opening = self._planned
                await self.start_stream(headers)
                self._planned, text = None, opening + text
            await self._write(text)

    def _start(self, status: int, content_type: str, headers: Mapping[str, str]) -> Awaitable[None]:
        raw = Headers({"content-type": content_type, **headers}).raw
        return self._send({"type": "http.response.start", "status": status, "headers": raw})

    def _write(self, text: str, more: bool = True) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})


def logprob_of(token: Token) -> float | None:
    """JSON has no NaN, which is the logprob of a prompt's first token."""
    return token.logprob if math.isfinite(token.logprob) else None


def reply_cost(runs: Sequence[Run]) -> int:
    """What listing the runs' tokens in a reply costs, for `Service.compute`."""
    return 2 * sum(
        (len(run.generations) + len(run.generations[0].prefill_tokens)) * (1 + run.request.top_n_tokens)
        for run in runs
    )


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
