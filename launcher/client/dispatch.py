"""Runs requests on an event loop of its own, for callers that block: in any thread, or under another loop."""

import asyncio
import itertools
import queue
import resource
import threading
from collections.abc import Coroutine, Generator, Iterable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from launcher.client.pacing import DEFAULT_RETRIES, Pacer, Unanswered
from launcher.client.service import Response, Service
from shard.types import SetupError

Key = TypeVar("Key")
T = TypeVar("T")

_WAKE_SECONDS = 0.2  # a blocked thread would miss a Ctrl-C that another thread happened to receive


class Event(NamedTuple):
    """One of a stream, which its Response follows."""

    value: Any


class Call(Generic[Key]):
    def __init__(self, key: Key, path: str, body: bytes, is_stream: bool = False) -> None:
        self.key, self.path, self.body, self.is_stream = key, path, body, is_stream


Outcome = Response | Unanswered | Event


class Dispatcher:
    def __init__(self, service: Service, width: int, retries: int = DEFAULT_RETRIES) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.pacer = Pacer(service, min(width, descriptors // 2) if descriptors > 0 else width, retries)
        self._loop = asyncio.SelectorEventLoop()
        self._closing = self._loop.create_future()
        self._is_closed = False
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="neuron-shard requests", daemon=True)
        self._thread.start()

    def __enter__(self) -> "Dispatcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        except CancelledError:
            raise _closed() from None
        finally:
            future.cancel()

    def outcomes(
        self, calls: Iterable[Call[Key]], width: int | None = None
    ) -> Generator[tuple[Key, Outcome], None, None]:
        """As they come. `calls` is read only as places come free, and closing this cancels those open."""
        arrived: queue.SimpleQueue[tuple[Call[Key], Event | None]] = queue.SimpleQueue()
        running: dict[Call[Key], Future[Response]] = {}
        left = iter(calls)

        def tell(call: Call[Key], value: object) -> None:
            arrived.put((call, None if isinstance(value, Future) else Event(value)))

        try:
            while True:
                for call in itertools.islice(left, (width or self.pacer.width) - len(running)):
                    listener = partial(tell, call)
                    work = self.pacer.post(call.path, call.body, listener if call.is_stream else None)
                    running[call] = self._submit(work)
                    running[call].add_done_callback(listener)
                if not running:
                    return
                try:
                    call, event = arrived.get(timeout=_WAKE_SECONDS)
                except queue.Empty:
                    continue
                yield call.key, event or _result(running.pop(call))
        finally:
            for future in running.values():
                future.cancel()

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._loop.call_soon_threadsafe(self._closing.set_result, None)
        if threading.current_thread() is not self._thread:  # the garbage collector runs in any
            self._thread.join()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._is_closed:
                work.close()
                raise _closed()
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()

    async def _serve(self) -> None:
        await self._closing
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self.pacer.service.close()


def _result(future: Future[Response]) -> Response | Unanswered:
    if future.cancelled():
        raise _closed()
    error = future.exception()
    return error if isinstance(error, Unanswered) else future.result()


def _closed() -> SetupError:
    return SetupError("The model has been closed", "load it again")
