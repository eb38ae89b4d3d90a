"""The large files that the launcher holds open, so that a replica can load the same model again."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from shard.system.files import some
from shard.types import SetupError

OVERWRITTEN_STATUS = os.EX_DATAERR  # of a replica that there is no use in starting again
HASHED_AT_ONCE = 4
_VARIABLE = "NEURON_SHARD_HELD_FILES"
_BLOCK_BYTES = 1 << 20


class OverwrittenError(SetupError):
    """The bytes that the server started with are gone."""


class HeldFile(NamedTuple):
    descriptor: int  # which the replica inherits
    origin: str  # the path that it had
    sha256: str


def as_environment(files: Sequence[HeldFile]) -> dict[str, str]:
    return {_VARIABLE: json.dumps(files)}


def from_environment() -> list[HeldFile]:
    """There are none at a first load."""
    return [HeldFile(*each) for each in json.loads(os.environ.get(_VARIABLE, "[]"))]


def stamp(file: int | os.PathLike[str]) -> tuple[int, int, int]:
    """Every write changes it. A modification time can be set back, and the inode's own time cannot."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sha256_of(descriptor: int) -> str:
    digest, offset = hashlib.sha256(), 0
    while block := os.pread(descriptor, _BLOCK_BYTES, offset):  # the position is shared between processes
        digest.update(block)
        offset += len(block)
    return digest.hexdigest()


@contextmanager
def verified(files: Sequence[HeldFile]) -> Iterator[None]:
    """Refuses to load in the block unless the files have their first content, and keep it to its end.

    Stamps alone cannot tell, since deleting or replacing a file changes the stamp of the one that is held.
    """
    try:
        stamps = [stamp(file.descriptor) for file in files]
        with ThreadPoolExecutor(HASHED_AT_ONCE) as pool:
            digests = list(pool.map(sha256_of, [file.descriptor for file in files]))
    except OSError as error:
        raise SetupError(
            f"The files that the server started with can no longer be read: {error.strerror}",
            "check the storage that holds the model, and restart the server.",
        ) from error
    if changed := [file.origin for file, digest in zip(files, digests, strict=True) if digest != file.sha256]:
        raise OverwrittenError(
            f"The content of {some(changed)} has changed since the server started, so this replica would not "
            "have the same weights and graphs as before",
            "restart the server to serve the new files. Next time, save them to another folder.",
        )
    yield
    if touched := [f.origin for f, first in zip(files, stamps, strict=True) if stamp(f.descriptor) != first]:
        raise SetupError(f"{some(touched)} changed while the replica loaded", "let the write finish.")
