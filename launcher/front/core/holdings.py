"""Keeps every replica's adapters the same. One that is down catches up before it gets a request."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import grpc

from shard.types import AdapterFiles
from shard.wire.client import ShardClient, ShardError

_POLL_SECONDS = 0.1


class Holdings:
    """Until its first `hold`, it asks nothing of any replica. Every method blocks."""

    def __init__(
        self, clients: Sequence[ShardClient], is_up: Sequence[bool], lose: Callable[[int, ShardError], None]
    ) -> None:
        self._clients, self._is_up, self._lose = clients, is_up, lose
        self._wanted: list[AdapterFiles] | None = None
        self._needed: set[str] = set()  # of a replica that is up, also during a change. Never edited
        self._lock = threading.Lock()

    def hold(self, adapters: Sequence[AdapterFiles], is_settled: bool) -> ShardError | None:
        """Returns the failure, if a replica refuses or none answers. Some may then have made the change.

        If these adapters are `is_settled`, a replica that has failed is held to them all the same.
        """
        with self._lock:
            names = {each.name for each in adapters}
            self._wanted, self._needed = list(adapters), self._needed & names
            calls = {at: self._ask(at, adapters) for at, is_up in enumerate(self._is_up) if is_up}
            # A frozen replica never answers, and its watch finds it out.
            while waiting := [call for at, call in calls.items() if self._is_up[at] and not call.done()]:
                wait(waiting, _POLL_SECONDS)
            answers = {at: call.result() for at, call in calls.items() if call.done()}
            for at, error in list(answers.items()):
                if error and error.code is grpc.StatusCode.UNAVAILABLE:
                    del answers[at]
                    self._lose(at, error)
            failure = next(filter(None, answers.values()), None) if answers else none_is_up()
            if is_settled or not failure:
                self._needed = names
            return failure

    def check(self, number: int) -> None:
        """Raises ShardError if it lacks an adapter, as one does that was started again unnoticed."""
        if needed := self._needed:
            held = self._clients[number].stats().adapters
            if self._needed is needed and not needed.issubset(held):
                raise ShardError(grpc.StatusCode.FAILED_PRECONDITION, "It lacks an adapter")

    def catch_up(self, number: int, rejoin: Callable[[], None]) -> None:
        """Calls `rejoin` while it has what the others have, or raises ShardError. It delays no change."""
        while True:
            wanted = self._wanted
            error = None if wanted is None else self._ask(number, wanted).result()
            with self._lock:
                if self._wanted is wanted:
                    if error:
                        raise error
                    return rejoin()

    def _ask(self, number: int, adapters: Sequence[AdapterFiles]) -> "Future[ShardError | None]":
        answer: Future[ShardError | None] = Future()

        def call() -> None:
            try:
                self._clients[number].hold_adapters(adapters)
                answer.set_result(None)
            except ShardError as error:
                answer.set_result(error)
            except ValueError:  # the channel was closed meanwhile
                answer.set_result(none_is_up())

        # Not a pool's thread, for which the process would wait at exit.
        threading.Thread(target=call, name="adapters", daemon=True).start()
        return answer


def none_is_up() -> ShardError:
    return ShardError(grpc.StatusCode.UNAVAILABLE, "No replica answers. They are being started again")
