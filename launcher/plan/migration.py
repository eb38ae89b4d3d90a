"""An artifact whose graphs this release cannot feed serves its weights with new ones, and is not touched."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.plan.finding import Finding, warn
from launcher.plan.host import Memory
from launcher.plan.memory import worker_bytes
from launcher.process.children import ChildFailed
from launcher.settings.options import Options
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.files import size
from shard.types import SetupError


def describe(options: Options) -> Finding:
    return warn(
        "the artifact has the graphs of an earlier release, so new ones for the same weights and limits are "
        "compiled into the cache; its folder is left as it is",
        f"to compile once for all hosts, run `{_export_command(options)}`, and serve the new folder.",
    )


def check_can_compile(spec: ModelSpec, config: ShardConfig, memory: Memory | None, options: Options) -> None:
    """A host that only ever served may be far smaller than the one that exported."""
    needed = worker_bytes(spec, config)
    if memory and needed > memory.total + memory.swap:
        raise SetupError(
            f"The artifact needs new graphs, which take about {size(needed)} to compile, and {memory.holder} "
            f"has {size(memory.total)}",
            _elsewhere(options),
        )


@contextmanager
def naming_export(options: Options) -> Iterator[None]:
    try:
        yield
    except ChildFailed as error:
        raise ChildFailed(
            error.cause, f"{error.fix} Or {_elsewhere(options)}", error.returncode, error.child
        ) from error


def _elsewhere(options: Options) -> str:
    return (
        f"run `{_export_command(options)}` on a host with more memory (it needs no device), and serve the "
        "new folder."
    )


def _export_command(options: Options) -> str:
    """The artifact supplies every setting."""
    artifact = options.model_id or ""
    words = [
        "neuron-shard",
        "export",
        "--model-id",
        artifact,
        "--output",
        f"{Path(artifact).absolute().name}-new",
    ]
    return shlex.join(
        words
        + ["--revision", options.revision or ""] * bool(options.revision)
        + ["--emulate"] * options.emulate
    )
