"""The one thread that makes every back-end call."""

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from shard.types import DeviceError

T = TypeVar("T")

_HOST_WORK = ("loading", "sampling")


class Call(Generic[T]):
    """Work for the device thread. Handing over a Future costs several times as much."""

    def __init__(self, name: str, work: Callable[[], T], allowance: float) -> None:
        self.name = name
        self.allowance = allowance
        self.error: BaseException | None = None
        self._work = work
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    @property
    def done(self) -> bool:
        return not self._unfinished.locked()

    def run(self) -> None:
        try:
            self._value = self._work()
        except BaseException as error:
            self.error = error

    def finish(self) -> None:
        self._unfinished.release()

    def wait(self, seconds: float) -> None:
        if self._unfinished.acquire(timeout=seconds):
            self._unfinished.release()

    def result(self) -> T:
        with self._unfinished:
            if self.error is not None:
                raise self.failure() from self.error
            return self._value

    def failure(self) -> DeviceError:
        return DeviceError(f"The device failed in {self.name}: {type(self.error).__name__}: {self.error}")


class Device:
    """Runs calls in the order submitted, and knows whether one has failed or is stuck."""

    def __init__(self, timeout: float = math.inf) -> None:
        self._timeout = timeout
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._current: tuple[Call, float] | None = None
        self._failed: Call | None = None
        self.busy_seconds = 0.0  # in the back end's calls
        threading.Thread(target=self._run, name="device", daemon=True).start()

    def submit(self, name: str, work: Callable[[], T], passes: float = 1) -> Call[T]:
        """The call may take the time-out once for each of its forward `passes`."""
        call = Call(name, work, self._timeout * passes)
        self._calls.put(call)
        return call

    def run_now(self, name: str, work: Callable[[], T], passes: float = 1) -> Call[T]:
        """Make a call from within `between_calls`, watched like any other."""
        call = Call(name, work, self._timeout * passes)
        self._make(call)
        return call

    def between_calls(self, work: Callable[[], T]) -> T:
        """Do host work on the device's thread, after the calls so far. Its errors are not the device's."""

        def attempt() -> T | Exception:
            try:
                return work()
            except Exception as error:
                return error

        outcome = self.submit("sampling", attempt, passes=math.inf).result()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def check(self) -> None:
        """Raise DeviceError if any call has failed, or the current one is overdue."""
        if self._failed is not None:
            raise self._failed.failure() from self._failed.error
        if current := self._current:
            call, started = current
            if time.monotonic() - started > call.allowance:
                raise DeviceError(
                    f"The device has been stuck in {call.name} for more than {call.allowance:g} s. "
                    "If the model is merely that slow, raise --device-timeout"
                )

    def close(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            self._make(call)

    def _make(self, call: Call) -> None:
        outer, started = self._current, time.monotonic()
        self._current = call, started
        call.run()
        self._current = outer
        if call.name not in _HOST_WORK:
            self.busy_seconds += time.monotonic() - started
        if call.error is not None and self._failed is None:
            self._failed = call
        call.finish()
