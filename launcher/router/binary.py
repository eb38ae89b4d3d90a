"""Finds TGI's router, and learns before the model loads whether it runs and which flags it has."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shard.types import SetupError

NAMES = ("text-generation-router", "text-generation-router-v2")

# Each of the router's flags also reads a variable, so it inherits only what is known to be harmless.
_INHERITED = re.compile(
    r"PATH|HOME|TMPDIR|TZ|LANG|LC_\w+|LD_\w+|DYLD_\w+|PYTHONHOME|MALLOC_\w+|SSL_CERT_\w+|(?i:\w+_proxy)"
    r"|RUST_BACKTRACE|TOKIO_WORKER_THREADS|RAYON_\w+|TOKENIZERS_PARALLELISM|OTEL_\w+|HF_HUB_USER_AGENT_ORIGIN"
)
_OR_BUILTIN = "or use --router builtin, which needs no router"
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class RouterBinary:
    path: str
    version: str  # such as "text-generation-router-v3 3.3.7"
    flags: frozenset[str]

    @property
    def learns_blocks_from_shard(self) -> bool:
        """v3 routers from 2.4 take the size of a KV block from the shard."""
        found = re.search(r"-v3 (\d+)\.(\d+)", self.version)
        return found is not None and (int(found[1]), int(found[2])) >= (2, 4)

    @property
    def sends_adapter_ids(self) -> bool:
        """Protocol v2 has no field for one. It is spoken by the v2 router, and by all before 2.1."""
        found = re.search(r"router (\d+)\.(\d+)", self.version)
        return (int(found[1]), int(found[2])) >= (2, 1) if found else "-v2 " not in self.version


def inherited_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if _INHERITED.fullmatch(name)}


def router_on_path(environ: Mapping[str, str], names: Sequence[str] = NAMES) -> RouterBinary | None:
    for name in names:
        if found := shutil.which(name, path=environ.get("PATH")):
            return _inspect(os.path.abspath(found), environ)
    return None


def find_router(choice: str, environ: Mapping[str, str]) -> RouterBinary:
    """`choice` is `tgi`, a command or a path."""
    is_tgi = choice.lower() == "tgi"
    if router := router_on_path(environ, NAMES if is_tgi else [os.path.expanduser(choice)]):
        return router
    if is_tgi:
        raise SetupError(
            f"TGI's router was chosen, and neither {' nor '.join(NAMES)} is on PATH",
            f"put it there, give --router its path, {_OR_BUILTIN}",
        )
    raise SetupError(
        f"The router {choice} is not an executable file",
        "give --router the path of text-generation-router, or one of builtin, tgi and none",
    )


def _inspect(path: str, environ: Mapping[str, str]) -> RouterBinary:
    flags = frozenset(re.findall(r"--[a-z][a-z-]+", _ask(path, "--help", environ)))
    if not {"--master-shard-uds-path", "--max-batch-size"} <= flags:
        raise SetupError(
            f"{path} is not a TGI router of release 1.4.1 or later, which can keep to fixed slots",
            f"install a newer text-generation-router, {_OR_BUILTIN}",
        )
    return RouterBinary(path, _ask(path, "--version", environ).strip(), flags)


def _ask(path: str, flag: str, environ: Mapping[str, str]) -> str:
    try:
        answer = subprocess.run(
            [path, flag],
            env=inherited_environment(environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    else:
        if answer.returncode == 0:
            return answer.stdout
        reason = answer.stderr.strip().rpartition("\n")[2] or f"{flag} ended with status {answer.returncode}"
    fix = "install a router built for this machine"
    if library := re.search(r"libpython[\d.]*\d", reason):
        fix = f"the router embeds Python, so put {library[0]} on LD_LIBRARY_PATH"
    raise SetupError(f"The router {path} does not run: {reason}", f"{fix}, {_OR_BUILTIN}")
