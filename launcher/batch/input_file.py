"""A job's input, read twice: to check all of it before a model loads, and then a window at a time."""

import hashlib
import io
import json
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, NamedTuple

from pydantic_core import to_json

from launcher.client.order import sort_key
from launcher.limits import MAX_LINE_CHARACTERS, read_json
from shard.types import SetupError

WINDOW_LINES, WINDOW_BYTES = 4096, 16_000_000
MAX_ID_CHARACTERS = 1024
EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hello"}}'

_KEYS = ("custom_id", "method", "url", "body")
_PATH = re.compile(r"(/[A-Za-z0-9_-]{1,64}){1,8}|/")
_CHANGES_ADAPTERS = re.compile(r"/adapters(/.*)?|/v1/(un)?load_lora_adapter")
_FAULTS_SHOWN = 5


class Line(NamedTuple):
    number: int
    custom_id: str
    path: str
    body: bytes
    model: object  # that the body names
    order: tuple[str, str]


class BadLine(NamedTuple):
    number: int
    custom_id: str | None
    code: str
    cause: str  # holds no text of the line, so it may be logged

    def __str__(self) -> str:
        return f"Line {self.number}: {self.cause}"


class InputFile:
    """Making it checks it. Memory does not grow with the file, as the ids are kept on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = self.bad_count = self.last_number = 0
        self.first_faults: list[BadLine] = []
        with ExitStack() as stack:
            try:
                self._text = self._open(stack)
                self._repeats = stack.enter_context(closing(sqlite3.connect("")))
                self._stamp = self._take_stamp()
                self.digest = self._check()
            except OSError as error:
                fix = "copy it to this machine first" if str(path).startswith("s3:") else "check --input"
                raise SetupError(f"Cannot read {path}: {error.strerror}", fix) from None
            except sqlite3.Error as error:
                cause = f"Cannot keep the ids of {path} in a temporary file: {error}"
                raise SetupError(cause, "free some space, or set TMPDIR to another folder") from None
            except UnicodeError:
                raise SetupError(f"{path} is not text", "save it as JSONL in UTF-8") from None
            self._stack = stack.pop_all()

    def __enter__(self) -> "InputFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def pending(self, done: Container[int]) -> Iterator[Line | BadLine]:
        """The lines whose numbers are not in `done`, each window of them in the order that is fastest."""
        window: list[Line | BadLine] = []
        size = 0
        for number, text in self._texts():
            if number not in done:
                window.append(self._repeat(number) or _parse(number, text))
                size += len(text)
            if len(window) >= WINDOW_LINES or size >= WINDOW_BYTES:
                yield from self._sorted(window)
                size = 0
        yield from self._sorted(window)

    def _sorted(self, window: list[Line | BadLine]) -> Iterator[Line | BadLine]:
        """Empties the window."""
        if self._take_stamp() != self._stamp:
            raise SetupError(
                f"{self.path} was changed while the job was reading it",
                "restore it and run the same command again, or start afresh with another --output",
            )
        window.sort(key=lambda line: line.order if isinstance(line, Line) else ())
        window.reverse()
        while window:
            yield window.pop()

    def _open(self, stack: ExitStack) -> IO[str]:
        file: IO[bytes] = stack.enter_context(self.path.open("rb"))
        self.status = os.fstat(file.fileno())
        if not file.seekable():  # a pipe
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        return io.TextIOWrapper(file, json.detect_encoding(file.read(4)), errors="surrogateescape")

    def _take_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._text.fileno())
        return status.st_size, status.st_mtime_ns

    def _texts(self) -> Iterator[tuple[int, str]]:
        """Each line that is not empty, with the number that an editor shows. A long one is cut."""
        self._text.seek(0)
        for number, text in enumerate(iter(lambda: self._text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(text) > MAX_LINE_CHARACTERS and not text.endswith("\n"):
                while (rest := self._text.readline(MAX_LINE_CHARACTERS)) and not rest.endswith("\n"):
                    pass
                yield number, text
            elif text := text.lstrip("\ufeff").strip():  # files that were joined keep their marks
                yield number, text

    def _check(self) -> str:
        digest, ids = hashlib.sha256(), self._repeats
        ids.execute("PRAGMA journal_mode = OFF")
        ids.execute("CREATE TABLE ids (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        ids.execute("CREATE TABLE repeats (line INTEGER PRIMARY KEY, first INTEGER)")
        for number, text in self._texts():
            digest.update(f"{number} {text}\n".encode(errors="surrogateescape"))
            line = _parse(number, text)
            if line.custom_id is not None:
                key = hashlib.sha256(line.custom_id.encode()).digest()[:16]
                if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, number)).rowcount:
                    ids.execute("INSERT INTO repeats SELECT ?, line FROM ids WHERE id = ?", (number, key))
                    line = self._repeat(number) or line
            self.count, self.last_number = self.count + 1, number
            if isinstance(line, BadLine):
                self.bad_count += 1
                self.first_faults += [line][: _FAULTS_SHOWN - len(self.first_faults)]
        if self.bad_count == self.count:
            why = f"No line of {self.path} is a request. {self.first_faults[0]}" if self.count else ""
            raise SetupError(why or f"{self.path} is empty", f"write one request a line, such as {EXAMPLE}")
        return digest.hexdigest()

    def _repeat(self, number: int) -> BadLine | None:
        """It goes without its id, which would hide the first line's answer from a reader that looks it up."""
        row = self._repeats.execute("SELECT first FROM repeats WHERE line = ?", (number,)).fetchone()
        return row and BadLine(
            number, None, "duplicate_custom_id", f"`custom_id` repeats that of line {row[0]}"
        )


def _parse(number: int, text: str) -> Line | BadLine:
    if len(text) > MAX_LINE_CHARACTERS:
        return BadLine(number, None, "line_too_long", f"it has over {MAX_LINE_CHARACTERS:,} characters")
    try:
        fields, _ = read_json(text.encode())
    except UnicodeError:
        return BadLine(number, None, "invalid_json_line", "it is not UTF-8: save the file as UTF-8")
    except ValueError as error:
        cause = str(error).replace(" at line 1 ", " at ")
        return BadLine(number, None, "invalid_json_line", f"it cannot be read as JSON: {cause}")
    if not isinstance(fields, dict):
        return BadLine(number, None, "invalid_json_line", "it is not a JSON object")
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_ID_CHARACTERS:
        cause = f"`custom_id` must be a string of 1 to {MAX_ID_CHARACTERS} characters"
        return BadLine(number, None, "invalid_custom_id", cause)
    if fault := _fault_in(fields):
        return BadLine(number, custom_id, *fault)
    path, body = fields["url"], fields["body"]
    return Line(number, custom_id, path, to_json(body), body.get("model"), sort_key(path, body))


def _fault_in(fields: dict[str, object]) -> tuple[str, str] | None:
    path, body = fields.get("url"), fields.get("body")
    if str(fields.get("method")).upper() != "POST":
        return "invalid_method", "`method` must be POST"
    if not isinstance(path, str) or not _PATH.fullmatch(path):
        return "invalid_url", "`url` must be the path of a route, such as /v1/chat/completions"
    if _CHANGES_ADAPTERS.fullmatch(path):  # lines run in no order, and with the operator's key
        return "invalid_url", "a batch cannot load or unload adapters: do that before the job"
    if not isinstance(body, dict):
        return "invalid_request", "`body` must be a JSON object"
    if fields.keys() - set(_KEYS):
        return "invalid_request", f"its keys must be only {', '.join(_KEYS)}: put the options in `body`"
    parameters = body.get("parameters")
    is_stream = body.get("stream") or (isinstance(parameters, dict) and parameters.get("stream"))
    if is_stream or path == "/generate_stream":
        return "invalid_request", "a batch cannot stream: leave `stream` out, and use a route that does not"
    return None
