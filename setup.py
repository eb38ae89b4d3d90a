"""Records the commit in what is built. All else is in pyproject.toml."""

import os
import re
import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

VERSION = runpy.run_path(str(Path(__file__).parent / "shard/version.py"))


def stamp(tree: str) -> None:
    given = os.environ.get("NEURON_SHARD_BUILD_COMMIT", "").strip()  # an image is built without .git
    if given and not re.fullmatch(r"[0-9a-f]{7,64}", given):
        raise SystemExit(f"The commit {given!r} is not a hash. Give what `git rev-parse HEAD` prints.")
    Path(tree, "shard", VERSION["STAMP"]).write_text(given or VERSION["commit"]() or "")


class StampedBuild(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:  # a checkout moves on, so it is asked when it runs
            stamp(self.build_lib)


class StampedArchive(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        stamp(base_dir)


setup(cmdclass={"build_py": StampedBuild, "sdist": StampedArchive})
