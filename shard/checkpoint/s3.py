"""The objects below an S3 prefix, as one listing showed them.

Each version of an object is an entry of our cache, and each listing is a folder of links to those. So a
changed object gives a new folder, in which the other objects need no second download.
"""

import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import ClassVar, TypeVar

from loguru import logger

from shard.artifact import cache
from shard.artifact.provenance import Maker
from shard.checkpoint.headers import Tensor, read_remote_header
from shard.checkpoint.s3_client import CONNECTIONS, SCHEME, Bucket, S3Object, changed
from shard.system.files import ARCHIVES, bytes_in, check_space, some
from shard.types import SetupError

MOST_OBJECTS = 20_000
PART_BYTES = 32 << 20
_FILES_AT_ONCE = 4
_KIND = "s3"
_CONTENT = "object"
_AS_IT_CAME = Maker((), ())  # no code of ours shapes these entries, so an upgrade keeps them
_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)
_LONGEST_NAME = 255  # bytes, on most file systems

T = TypeVar("T")


def is_s3(model_id: str) -> bool:
    return model_id.lower().startswith(SCHEME)


@dataclass(frozen=True)
class Prefix:
    bucket: Bucket
    prefix: str  # empty, or ending in a slash, so that `model` does not take in `model-v2`
    files: Mapping[str, S3Object]  # by their paths below it
    folder: Path

    sha: ClassVar[None] = None
    offline: ClassVar[bool] = False  # only a listing can tell that a copy is still current
    is_public: ClassVar[bool] = False

    def holds(self, name: str) -> bool:
        path = self.folder / name
        return name in self.files and path.is_file() and path.stat().st_size == self.files[name].size

    def remember(self) -> None:
        """Nothing is kept for a start offline."""

    def headers(self, names: Sequence[str]) -> list[dict[str, Tensor]]:
        """Of safetensors files, without downloading them."""

        def header(each: S3Object) -> dict[str, Tensor]:
            def read(start: int, end: int) -> bytes:
                return b"".join(self.bucket.read(each, start, end))

            return read_remote_header(read, each.size, self.bucket.url(each.key))

        return _each(header, [self.files[name] for name in names], CONNECTIONS)

    def download(self, names: list[str], on_bytes: Callable[[int], object] = lambda _: None) -> None:
        wanted = [name for name in dict.fromkeys(names) if not self.holds(name)]
        if absent := [name for name in wanted if name not in self.files]:
            raise SetupError(
                f"{self.bucket.url(self.prefix)} lacks {some(absent)}", "upload the whole model."
            )
        if not wanted:
            return
        new = [each for each in map(self.files.__getitem__, wanted) if not self._cached(each)]
        needed, what = sum(each.size for each in new), f"Downloading {self.bucket.url(self.prefix)}"
        check_space(what, (), self.folder.parent, cache.MAKE_ROOM, needed - sum(map(self._begun, new)))
        on_bytes(sum(self.files[name].size for name in wanted) - needed)
        ended = threading.Event()
        try:
            _each(partial(self._fetch, on_bytes=on_bytes, ended=ended), wanted, _FILES_AT_ONCE)
        finally:
            ended.set()

    def check_unchanged(self) -> None:
        """A listing made during an upload shows files of both versions, and the old ones change soon."""
        now = _listing(self.bucket, self.prefix)
        for name in filter(self.holds, self.files):
            if now.get(name) != self.files[name]:
                raise changed(self.bucket.url(self.prefix + name))

    def job(self, names: Iterable[str]) -> list[str]:
        """The module and arguments of a child that downloads the files."""
        objects = (json.dumps(self.files[name]) for name in names)
        return ["shard.jobs.download_s3", self.bucket.name, self.prefix, str(self.folder), *objects]

    def _key(self, wanted: S3Object) -> str:
        return cache.digest([self.bucket.endpoint, self.bucket.name, wanted])

    def _cached(self, wanted: S3Object) -> Path | None:
        return cache.find(_KIND, self._key(wanted), _AS_IT_CAME)

    def _begun(self, wanted: S3Object) -> int:
        """The room that it has already, from another process or from a download that was killed."""
        return bytes_in(self.folder.parents[1].glob(f"{self._key(wanted)}-*.partial/{_CONTENT}"))

    def _fetch(self, name: str, on_bytes: Callable[[int], object], ended: threading.Event) -> None:
        wanted, link = self.files[name], self.folder / name

        def fill(path: Path, start: int) -> None:
            with path.open("r+b") as file:
                file.seek(start)
                for block in self.bucket.read(wanted, start, min(start + PART_BYTES, wanted.size)):
                    if ended.is_set():
                        raise SetupError("The download was stopped", "start again.")
                    on_bytes(file.write(block))

        def build(folder: Path) -> None:
            (path := folder / _CONTENT).touch()
            _each(partial(fill, path), range(0, wanted.size, PART_BYTES), CONNECTIONS // _FILES_AT_ONCE)

        content = cache.entry(_KIND, self._key(wanted), build, maker=_AS_IT_CAME) / _CONTENT
        draft = link.with_name(f".{os.getpid()}-{threading.get_ident()}")
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            draft.symlink_to(content)
            draft.replace(link)
        except OSError as error:
            raise SetupError(f"Cannot write {link}: {error.strerror}", cache.MAKE_ROOM) from error


def open_prefix(url: str) -> Prefix:
    name, _, key = url[len(SCHEME) :].partition("/")
    if not _BUCKET.fullmatch(name):  # not repeated, as it may hold a secret
        raise SetupError(
            f"What follows {SCHEME} is no bucket's name",
            f"write {SCHEME}BUCKET/PREFIX, and leave the credentials to AWS's own variables and files.",
        )
    key = key.removesuffix("config.json") if PurePosixPath(key).name == "config.json" else key
    bucket, key = Bucket(name), key.strip("/")
    prefix = f"{key}/" if key else ""
    listed = _listing(bucket, prefix)
    folders = {str(parent) for path in listed for parent in PurePosixPath(path).parents}
    # Consoles and other tools mark a folder with an empty object.
    listed = {path: each for path, each in listed.items() if path.rpartition("/")[2] and path not in folders}
    files = {path: each for path, each in listed.items() if _is_plain_path(path)}
    if strays := sorted(listed.keys() - files.keys()):
        logger.warning(
            f"Leaving out objects of {bucket.url(prefix)} that no file can be named as: {some(strays)}"
        )
    if not files:
        raise _nothing_there(bucket, key)
    version = cache.digest([bucket.endpoint, name, prefix, files])
    return Prefix(bucket, prefix, files, cache.private_folder(_KIND) / version)


def _listing(bucket: Bucket, prefix: str) -> dict[str, S3Object]:
    found = list(islice(bucket.objects(prefix), MOST_OBJECTS + 1))
    if len(found) > MOST_OBJECTS:
        raise SetupError(
            f"{bucket.url(prefix)} holds more than {MOST_OBJECTS:,} objects", "name the prefix of one model."
        )
    return {each.key.removeprefix(prefix): each for each in found}


def _is_plain_path(path: str) -> bool:
    """A key is any text, and as a path it could lead out of the cache."""
    parts = path.split("/")
    return "\0" not in path and all(
        p not in ("", ".", "..") and len(p.encode()) <= _LONGEST_NAME for p in parts
    )


def _nothing_there(bucket: Bucket, key: str) -> SetupError:
    url, near = bucket.url(key), [name for name in bucket.names_like(key) if name != f"{key}/"]
    if key in near and key.endswith(ARCHIVES):
        return SetupError(
            f"{url} is an archive, and a model is a prefix with a config.json",
            "download and unpack it, and pass that folder or upload it with `aws s3 sync`. As a SageMaker "
            "model's data, a .tar.gz is unpacked for you.",
        )
    if key in near:
        return SetupError(
            f"{url} is one object, and a model is a prefix with a config.json", "pass its folder."
        )
    return SetupError(
        f"There is nothing below {url.rstrip('/')}/" + (f", though there is {some(near)}" if near else ""),
        "check the prefix, in which case matters, or upload the model with `aws s3 sync`.",
    )


def _each(work: Callable[..., T], items: Sequence[object], at_once: int) -> list[T]:
    """The first failure, or a signal, ends the wait at once."""
    if len(items) == 1:
        return [work(items[0])]
    pool = ThreadPoolExecutor(at_once)
    try:
        futures = [pool.submit(work, item) for item in items]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
