"""An artifact whose graphs this release cannot feed serves its weights with new ones, and is not touched."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from launcher.plan.finding import Finding, warn
from launcher.plan.host import Memory
from launcher.plan.memory import worker_bytes
from launcher.process.children import ChildFailed
from launcher.settings.options import Options
from launcher.settings.setting import show
from launcher.settings.table import BY_NAME
from shard.artifact.manifest import Graphs
from shard.backends.neuron.runtime import COMPILER_FLAGS
from shard.checkpoint.spec import ModelSpec
from shard.config import GRAPH_SETTINGS, ShardConfig
from shard.system.files import size
from shard.types import SetupError


@dataclass(frozen=True)
class Migration:
    options: Options
    stored: Graphs

    def adopt_compiler_flags(self) -> None:
        """The model may compile only with them, and a host that merely served had no need to set them."""
        if self.stored.compiler_flags and not os.environ.get(COMPILER_FLAGS, "").strip():
            os.environ[COMPILER_FLAGS] = self.stored.compiler_flags

    def describe(self) -> Finding:
        return warn(
            "the artifact has the graphs of an earlier release, so its weights serve with new ones, which "
            "are compiled once into the cache; its folder is left as it is",
            f"to compile once for all hosts, {self._exporting()}",
        )

    def check_can_compile(self, spec: ModelSpec, config: ShardConfig, memory: Memory | None) -> None:
        """A host that only ever served may be far smaller than the one that exported."""
        needed = worker_bytes(spec, config)
        if memory and needed > memory.total + memory.swap:
            raise SetupError(
                f"The artifact has the graphs of an earlier release. New ones take about {size(needed)} to "
                f"compile, and {memory.holder} has {size(memory.total)}",
                f"on a host with more memory, {self._exporting()}",
            )

    @contextmanager
    def naming_export(self) -> Iterator[None]:
        try:
            yield
        except ChildFailed as error:
            fix = f"{error.fix} To compile this artifact's new graphs elsewhere, {self._exporting()}"
            raise ChildFailed(error.cause, fix, error.returncode, error.child) from error

    def _exporting(self) -> str:
        return f"run `{self._command()}`, which needs no device, and serve the new folder."

    def _command(self) -> str:
        """The artifact supplies every setting, apart from those that this start changes."""
        artifact = self.options.model_id or ""
        words = ["neuron-shard", "export", artifact, "--output", _beside(artifact)]
        for name in ("revision", *GRAPH_SETTINGS):
            if (value := self.options.asked(name)) not in (None, self.stored.setting(name)):
                words += [BY_NAME[name].flags[0], show(value)]
        if self.options.emulate:
            words.append("--emulate")
        flags = os.environ.get(COMPILER_FLAGS)
        return (f"{COMPILER_FLAGS}={shlex.quote(flags)} " if flags else "") + shlex.join(words)


def _beside(artifact: str) -> str:
    """A name in the working folder, since the artifact's may be read-only, but never within the artifact."""
    folder = Path(artifact).expanduser().resolve()
    is_within = folder.exists() and Path().resolve().is_relative_to(folder)
    return f"{folder if is_within else folder.name}-new"
