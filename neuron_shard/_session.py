"""A loaded model as `LLM` uses it: a private server, and requests to its routes."""

import json
import os
import re
import sys
import warnings
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, TypeVar

from launcher.client.dispatch import Call, Dispatcher, Event
from launcher.client.http import PrivateService
from launcher.client.pacing import Unanswered
from launcher.client.service import Response
from launcher.process.private_server import PrivateServer
from neuron_shard._settings import launch_of, with_keywords
from neuron_shard.errors import InputError, LoadError, NeuronShardError, ServerError
from shard.system.progress import Progress
from shard.types import SetupError

Key = TypeVar("Key")
T = TypeVar("T")


class Session:
    def __init__(self, model: object, keywords: Mapping[str, object]) -> None:
        self._pid = os.getpid()
        try:
            launch = launch_of(model, keywords)
            for note in launch.notes:
                warnings.warn(note, stacklevel=3)
            # A notebook's stderr is no descriptor that a child could inherit.
            log = None if sys.stderr is sys.__stderr__ else sys.stderr
            self._server = PrivateServer(launch.flags, launch.variables, log)
            try:
                self.served = self._server.wait_until_ready()
                self._service = PrivateService(self._server, self.served)
                self._dispatcher = Dispatcher(self._service, self.served.width)
            except BaseException:
                self._server.close()
                raise
        except SetupError as error:
            raise LoadError(with_keywords(str(error))) from None

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked copy must leave the model to its parent
            try:
                self._dispatcher.close()
            finally:
                self._server.close()

    def get(self, path: str) -> Any:
        self._check_process()
        try:
            return self._dispatcher.wait(
                self._dispatcher.pacer.persist(lambda: self._service.get(path))
            ).value
        except (SetupError, Unanswered) as error:
            raise ServerError(with_keywords(str(error))) from None

    def post(self, path: str, body: object) -> Any:
        if not re.fullmatch(r"/[\w./-]*", path) or (isinstance(body, dict) and body.get("stream")):
            raise refusal(None, "`post` takes the path of a route, such as /tokenize, and cannot stream")
        [(_, response)] = self.outcomes([Call(None, path, encoded(body, None))])
        if isinstance(response, Response) and response.status != 200:
            raise refusal(None, response.message)
        return response.value

    def outcomes(
        self, calls: Iterable[Call[Key]], width: int | None = None
    ) -> Generator[tuple[Key, Response | Event], None, None]:
        """A refusal is an outcome too. Any other failure raises."""
        self._check_process()
        try:
            with closing(self._dispatcher.outcomes(calls, width)) as outcomes:
                for key, outcome in outcomes:
                    if isinstance(outcome, Unanswered):
                        self._server.check()
                        cause = outcome.response.message if outcome.response else outcome
                        raise ServerError(f"The model failed on a request: {cause}")
                    yield key, outcome
        except SetupError as error:
            raise ServerError(with_keywords(str(error))) from None

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise ServerError("This LLM belongs to the process that made it. Fix: make one after the fork")


def collected(
    what: str, results: Generator[tuple[int, T], None, None], count: int, shows_progress: bool
) -> list[T]:
    """In the order of their numbers. An error takes with it those that had come."""
    ordered: list[Any] = [None] * count
    progress = Progress(what, count, "inputs", quiet=not shows_progress or count < 2)
    try:
        progress.start()  # as a block, it would log a line for every call
        with closing(results):
            for number, result in results:
                ordered[number] = result
                progress.advance()
    except NeuronShardError as error:
        error.results = ordered
        raise
    finally:
        progress.stop()
    return ordered


def refusal(index: int | None, cause: str) -> InputError:
    cause = with_keywords(cause.removeprefix("Input validation error: "))
    error = InputError(cause if index is None else f"Input {index}: {cause}")
    error.index = index
    return error


def encoded(body: object, index: int | None) -> bytes:
    try:
        return json.dumps(body, default=_plain, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise refusal(index, f"it cannot be sent as JSON: {error}") from None


def _plain(value: Any) -> object:
    """numpy's and torch's numbers, and the messages of OpenAI's client."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not text, a number, a list or a dict")
