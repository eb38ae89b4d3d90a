"""Sends a request until it has an answer that another try would not change, as fast as the service allows."""

import asyncio
import random
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from launcher.client.service import Listener, Response, Service, Unreachable
from shard.types import SetupError

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # before each retry. The last is repeated
DEFAULT_RETRIES = 10  # about two minutes
_FAULT_RETRIES = 2  # where the service is up and fails, the request itself may be the cause
_LONGEST_RETRY_AFTER = 120.0
_RECOVERY_POLL_SECONDS = 0.25
_MOST_NOT_FOUND = 100  # requests, with none answered, before the address counts as wrong
_REFUSALS = (400, 413, 422)
_OUTAGES = (408, 502, 503)


class Unanswered(Exception):
    """The service failed this request, and may answer it later. The message holds no text of it."""

    def __init__(self, cause: str, response: Response | None = None) -> None:
        super().__init__(cause)
        self.response = response


def is_final(response: Response) -> bool:
    """A 404 counts only from the model's own server, since a proxy gives one while it has no pod."""
    if response.status in (404, 405, 409):
        return bool(response.error_type)
    if response.status == 424:  # as in Text Embeddings Inference, also for a route of another kind of model
        return response.message.startswith(("model is not a", "This route is for"))
    return response.status in _REFUSALS or (response.status == 200 and response.value is not None)


class Pacer:
    """Keeps up to `width` requests open, and after a 429 only as many as the service has accepted."""

    def __init__(self, service: Service, width: int, retries: int = DEFAULT_RETRIES) -> None:
        self.service, self.width = service, width
        self._retries = retries
        self._allowed, self._open = float(width), 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._answers = self._not_found = 0

    async def post(self, path: str, body: bytes, listener: Listener | None = None) -> Response:
        """Raises Unanswered, or SetupError if the service has answered nothing during all the retries."""
        has_told = False

        def tell(event: object) -> None:
            nonlocal has_told
            has_told = True
            assert listener
            listener(event)

        async def attempt() -> Response:
            try:
                response = await self.service.post(path, body, tell if listener else None)
            except Unreachable as error:
                if has_told:
                    raise Unanswered(str(error)) from None
                raise
            if has_told and not is_final(response):  # a second stream would repeat its start
                raise Unanswered(f"status {response.status}", response)
            return response

        return await self.persist(attempt)

    async def identity(self) -> str:
        """One retry, so that a mistyped address is reported at once."""
        with suppress(Unreachable):
            return await self.service.identity()
        await asyncio.sleep(PAUSES[2])
        try:
            return await self.service.identity()
        except Unreachable as error:
            raise self._down(str(error)) from None

    async def persist(self, attempt: Callable[[], Awaitable[Response]]) -> Response:
        answers_before, tries, faults = self._answers, 0, 0
        while True:
            response = None
            try:
                async with self._place():
                    response = await attempt()
                    if is_final(response):
                        self._answers += 1
                        self._allowed = min(self._allowed + 1 / self._allowed, self.width)
                        return response
                    if response.status == 429:
                        self._allowed = max(1.0, min(self._allowed, self._open - 1))
                cause = f"status {response.status}" if response.status != 200 else "a reply that is not JSON"
                is_fault = response.status not in (429, *_OUTAGES) and await self._is_healthy()
            except Unreachable as error:
                # One that recovers is waited for without end, so its fault must not pass for an outage.
                cause, is_fault = str(error), self.service.will_recover() and await self._is_healthy()
            if is_fault and (faults := faults + 1) > min(_FAULT_RETRIES, self._retries):
                self._not_found += bool(response and response.status in (404, 405))
                is_astray = self._not_found > _MOST_NOT_FOUND and not self._answers
                raise self._down(cause) if is_astray else Unanswered(cause, response)
            if self.service.will_recover() and not is_fault:
                await asyncio.sleep(_RECOVERY_POLL_SECONDS)
                continue
            if response and response.status == 429 and self._answers > answers_before:
                answers_before, tries = self._answers, 0  # it is only waiting for its turn
            if tries >= self._retries and not is_fault:
                raise Unanswered(cause, response) if self._answers > answers_before else self._down(cause)
            pause = PAUSES[min(tries, len(PAUSES) - 1)] * random.uniform(0.75, 1.25)
            await asyncio.sleep(
                max(pause, min(response.retry_after if response else 0, _LONGEST_RETRY_AFTER))
            )
            tries += 1

    async def _is_healthy(self) -> bool:
        with suppress(Unreachable):
            return await self.service.is_healthy()
        return False

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        try:
            await turn
            yield
        finally:
            self._open -= not turn.cancelled()
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._open < int(self._allowed):
            if not (turn := self._waiting.popleft()).cancelled():
                self._open += 1
                turn.set_result(None)

    def _down(self, cause: str) -> SetupError:
        return SetupError(
            f"No answer from {self.service.name} ({cause})",
            "check --url and the service, and run the same command again to go on",
        )
