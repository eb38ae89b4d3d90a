"""What makes a derived folder besides its inputs: our own source, and the libraries that it calls."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

_PROJECT = Path(__file__).resolve().parents[2]
# All that read or write a model's files, directly or beneath transformers. One that is absent counts too.
MODEL_LIBRARIES = (
    *("torch", "numpy", "safetensors", "transformers", "peft", "accelerate"),
    *("tokenizers", "sentencepiece", "protobuf", "tiktoken", "mistral-common"),
)

# Searching the text is far quicker than parsing it, and also finds a job that is named in a string.
_MENTION = re.compile(r"\b((?:shard|launcher)(?:\.\w+)*)(?: import (\([^)]*\)|.*))?")


@dataclass(frozen=True)
class Maker:
    modules: tuple[str, ...]  # where the work starts; all that they reach counts
    libraries: tuple[str, ...] = MODEL_LIBRARIES

    def state(self) -> dict[str, str | None]:
        """Equal wherever and whenever the same code is installed."""
        code = {name: hashlib.sha256(text).hexdigest() for name, text in reached_from(self.modules).items()}
        return {**code, **{name: _release(name) for name in self.libraries}}


def reached_from(modules: Iterable[str]) -> dict[str, bytes]:
    """The source of these modules of ours, and of all that they import or name, by its relative path."""
    sources: dict[str, bytes] = {}
    waiting, seen = set(modules), set()
    while waiting:
        seen.add(name := waiting.pop())
        stem = name.replace(".", "/")
        found = {name.rpartition(".")[0] or name}
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if (_PROJECT / file).is_file():
                sources[file] = (_PROJECT / file).read_bytes().replace(b"\r\n", b"\n")
                found.update(_mentions(sources[file].decode()))
        waiting |= found - seen
    return sources


def _mentions(text: str) -> Iterator[str]:
    for module, members in _MENTION.findall(text):
        yield module
        yield from (f"{module}.{member}" for member in re.findall(r"\w+", members))


def _release(library: str) -> str | None:
    try:
        installed = metadata.distribution(library)
    except metadata.PackageNotFoundError:
        return None
    # All the commits between two releases have one version number.
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    return installed.version + origin.get("vcs_info", {}).get("commit_id", "")
