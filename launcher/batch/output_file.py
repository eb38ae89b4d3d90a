"""A job's output, which is also its only record of progress.

Each line's `id` holds three marks, of the input, the settings and the model, and then the number of the line
that it answers. So no second file can be lost or disagree, and a file with any other line is not ours.
"""

import fcntl
import hashlib
import json
import os
import re
import stat
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic_core import from_json

from launcher.batch.input_file import BadLine, InputFile, Line
from launcher.client.service import Response
from shard.artifact.readers import Readers
from shard.types import SetupError

_OPENING = b'{"id":"batch_req_'
_ID = re.compile(re.escape(_OPENING) + rb'([0-9a-f]{12})_([0-9a-f]{8})_([0-9a-f]{8})_([1-9][0-9]{0,11})"')
_SYNC_SECONDS = 5.0
_AFRESH = "choose another --output"


def _mark(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]


class LineNumbers:
    """A set that takes a bit for each line."""

    def __init__(self, last: int) -> None:
        self._bits = bytearray(last // 8 + 1)

    def __contains__(self, number: object) -> bool:
        return isinstance(number, int) and bool(self._bits[number // 8] >> number % 8 & 1)

    def add(self, number: int) -> None:
        self._bits[number // 8] |= 1 << number % 8


class OutputFile:
    """Making it locks the file and reads what earlier runs did. Nothing in it changes before `begin`."""

    def __init__(self, path: Path, source: InputFile, settings: str) -> None:
        self.path = path
        self.done = LineNumbers(source.last_number)
        self.count = self.failed = 0
        self.first_failure: tuple[int, str] | None = None  # its number and its code
        self._source = source
        self._marks = [source.digest[:12], _mark(settings), ""]
        self._whole_bytes = 0
        self._synced_at = time.monotonic()
        self._descriptor = self._open()
        try:
            self._claim()
            self._read_earlier()
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> "OutputFile":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def begin(self, model: str) -> None:
        """`model` is the identity of what will answer. A line that a killed run left unfinished goes."""
        if self._marks[2] not in ("", _mark(model)):
            raise SetupError(
                f"The answers in {self.path} came from another model, or other adapters, types or lengths",
                f"go on with the model and the settings that began it, or {_AFRESH}",
            )
        self._marks[2] = _mark(model)
        os.ftruncate(self._descriptor, self._whole_bytes)

    def add_bad(self, line: BadLine) -> None:
        self._append(line.number, line.custom_id, b"null", {"code": line.code, "message": str(line)})

    def add(self, line: Line, response: Response) -> None:
        error, body = None, response.content
        if response.status != 200:
            code, message = response.error_type or "invalid_request", response.message
            error = {"code": code, "message": f"Line {line.number}: {message}"}
            body = _json(
                {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
            )
        elif not body.isascii() or b"\n" in body or b"\r" in body:  # readers split at Unicode's breaks too
            body = _json(response.value)
        head = _json({"status_code": response.status, "request_id": response.request_id})
        self._append(line.number, line.custom_id, b'%s,"body":%s}' % (head[:-1], body), error)

    def sync(self) -> None:
        """Also notices a file that was deleted or replaced, whose further answers nobody could read."""
        self._synced_at = time.monotonic()
        try:
            os.fsync(self._descriptor)
            is_there = os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
        except FileNotFoundError:
            is_there = False
        except OSError as error:
            raise self._unwritable(error) from None
        if not is_there or os.fstat(self._descriptor).st_size != self._whole_bytes:
            raise SetupError(
                f"Another program moved, deleted or changed {self.path} during the job",
                "run the same command again",
            )

    def _append(
        self, number: int, custom_id: str | None, response: bytes, error: dict[str, str] | None
    ) -> None:
        head = _json({"id": f"batch_req_{'_'.join(self._marks)}_{number}", "custom_id": custom_id})
        left = record = b'%s,"response":%s,"error":%s}\n' % (head[:-1], response, _json(error))
        try:
            while left:
                left = left[os.write(self._descriptor, left) :]
        except OSError as failure:
            raise self._unwritable(failure) from None
        self._count(number, len(record), error)
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self.sync()

    def _count(self, number: int, size: int, error: dict[str, str] | None) -> None:
        self.done.add(number)
        self.count += 1
        self._whole_bytes += size
        if error:
            self.failed += 1
            failure = number, str(error["code"])
            self.first_failure = min(self.first_failure or failure, failure)

    def _open(self) -> int:
        if str(self.path).startswith("s3:"):
            raise SetupError("--output must be a file on this machine", "copy it to S3 when the job is done")
        flags = os.O_RDWR | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
        try:
            try:
                descriptor = os.open(self.path, flags | os.O_CREAT | os.O_EXCL, 0o600)
            except FileExistsError:  # also for a link to nothing, which must not make a file elsewhere
                return os.open(self.path, flags)
        except OSError as error:
            raise SetupError(f"Cannot write {self.path}: {error.strerror}", _AFRESH) from None
        with suppress(OSError):  # a pipe names no readers, so its answers stay private
            readers = Readers.of([self._source.path], self.path)
            replace(readers, file_mode=readers.file_mode | stat.S_IWUSR).admit(self.path)
        return descriptor

    def _claim(self) -> None:
        status = os.fstat(self._descriptor)
        if os.path.samestat(status, self._source.status):
            raise SetupError(f"{self.path} is the input itself", _AFRESH)
        if not stat.S_ISREG(status.st_mode):
            raise SetupError(f"{self.path} is not a plain file, so no job could continue from it", _AFRESH)
        if any(os.path.samestat(status, os.fstat(log)) for log in (1, 2) if log != self._descriptor):
            raise SetupError(f"{self.path} is where the log goes", _AFRESH)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another job is writing {self.path}", f"wait for it, or {_AFRESH}") from None
        except OSError as error:
            cause = f"Cannot lock {self.path} against a second job: {error.strerror}"
            raise SetupError(cause, f"{_AFRESH}, on a file system that has locks") from None

    def _read_earlier(self) -> None:
        with open(self._descriptor, "rb", closefd=False) as file:
            while start := file.read(len(_OPENING)):
                # Its start comes first, since a stranger's file may be one huge line.
                record = start + file.readline() if start == _OPENING else start
                if start == _OPENING and record.endswith(b"\n"):
                    self._read_record(record)
                elif not self._is_torn(record) or file.read(1):
                    raise self._not_ours()

    def _is_torn(self, record: bytes) -> bool:
        ours = _OPENING + "_".join(self._marks[:2]).encode()
        if _ID.match(record):
            self._check_marks(record)
        return record.startswith(ours) or ours.startswith(record)

    def _read_record(self, record: bytes) -> None:
        number = self._check_marks(record)
        try:
            error = from_json(record)["error"]
            is_sound = error is None or "code" in error
        except (ValueError, KeyError, TypeError):
            is_sound = False
        if not is_sound or number > self._source.last_number or number in self.done:
            raise SetupError(
                f"Line {self.count + 1} of {self.path} is damaged, or repeats an earlier one",
                "delete that line, and run the same command again",
            )
        self._count(number, len(record), error)

    def _check_marks(self, record: bytes) -> int:
        """Returns the number of the line that it answers."""
        if not (match := _ID.match(record)):
            raise self._not_ours()
        source, settings, model, number = (part.decode() for part in match.groups())
        if source != self._marks[0]:
            raise SetupError(
                f"{self.path} answers another input, or {self._source.path} has changed since",
                f"go on with the input that began it, or {_AFRESH}",
            )
        if settings != self._marks[1] or self._marks[2] not in ("", model):
            raise SetupError(
                f"{self.path} was begun with another model, or with settings that give other answers",
                f"go on with the same model and settings, or {_AFRESH}",
            )
        self._marks[2] = model
        return int(number)

    def _not_ours(self) -> SetupError:
        return SetupError(
            f"{self.path} exists, and its line {self.count + 1} was not written by this job",
            f"{_AFRESH}, or move that file away",
        )

    def _unwritable(self, error: OSError) -> SetupError:
        return SetupError(
            f"Cannot write {self.path}: {error.strerror}",
            "make room, and run the same command again to go on",
        )


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
