"""Reading a model's small text files, however they were saved."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shard.types import SetupError

GIB = 1 << 30
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
_LFS_SIGNATURE = b"version https://git-lfs"


def read_bytes(path: Path, count: int = -1) -> bytes:
    """The file's content, or its first `count` bytes. A Git LFS pointer is reported as one."""
    try:
        with path.open("rb") as file:
            content = file.read(count if count < 0 else max(count, len(_LFS_SIGNATURE)))
    except OSError as error:
        if path.is_symlink() and not path.exists():
            raise SetupError(
                f"{path} is a link to {path.readlink()}, which does not exist",
                "copy the folder again with its links resolved (cp -rL, or tar -h).",
            ) from error
        raise SetupError(f"Cannot read {path}: {error.strerror}", "check the path and its mode.") from error
    if content.startswith(_LFS_SIGNATURE):
        raise SetupError(
            f"{path} is a Git LFS pointer, not the file that it stands for",
            "run `git lfs install && git lfs pull` in the clone, or pass the model's hub id.",
        )
    return content if count < 0 else content[:count]


def read_text(path: Path) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, without its byte-order mark and with Unix line ends."""
    content = read_bytes(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise SetupError(
            f"{path} is not UTF-8 text (byte {error.start} is {content[error.start]:#04x})",
            "save it again as UTF-8.",
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_value(path: Path) -> object:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if not text.strip():
            raise SetupError(f"{path} is empty", "download it again.") from error
        start = getattr(error, "pos", 0)
        raise SetupError(
            f"{path} is not valid JSON: {error}, near {text[max(0, start - 20) : start + 20]!r}",
            "mend it (JSON has no comments, and no comma before } or ]), or download it again.",
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise SetupError(f"{path} does not hold a JSON object", "download it again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def is_inside(name: object) -> bool:
    """Whether a file name taken from an index or a manifest stays within its folder."""
    return isinstance(name, str) and name != "" and not name.startswith("/") and ".." not in name.split("/")


def bytes_in(paths: Iterable[Path]) -> int:
    """The size of those that are files."""
    return sum(path.stat().st_size for path in paths if path.is_file())


def check_space(what: str, files: Iterable[Path], folder: Path, fix: str, at_least: int = 0) -> None:
    """Refuse, before minutes of work, to write as much as the files hold where it cannot fit."""
    needed, free = max(at_least, sum(path.stat().st_size for path in files)), shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(
            f"{what} needs more than {size(needed)}, and the disk of {folder.parent} has {size(free)} free",
            fix,
        )


def size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB / 10 else f"{count / (1 << 20):.1f} MiB"


def some(names: list[str], shown: int = 3) -> str:
    """The first few of a list, for a message."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
