"""The commit that this copy was made from. setup.py runs this file, so it imports nothing of ours."""

import functools
import subprocess
from pathlib import Path

STAMP = "COMMIT"  # in the package of every wheel and source archive; empty where the build did not know

_PACKAGE = Path(__file__).resolve().parent


@functools.cache
def commit() -> str | None:
    """What the build recorded, or else the HEAD of the checkout that this runs from."""
    if (stamp := _PACKAGE / STAMP).exists():
        return stamp.read_text().strip() or None
    # A copy of the code may lie in the repository of some other project.
    is_ours = 'name = "neuron-shard"' in _git("show", "HEAD:pyproject.toml").splitlines()
    return _git("rev-parse", "HEAD").strip() if is_ours else None


def _git(*words: str) -> str:
    """Naming the repository keeps git from looking for one in the folders above."""
    command = ["git", f"--git-dir={_PACKAGE.parent / '.git'}", *words]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    except OSError:  # git is not installed
        return ""
