"""Every name that a release offered is still there, and takes the calls that it took."""

import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from shard import moved
from tests.released.record import parameters
from tests.support.servers import ROOT

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")}


def takes_the_same_calls(before, now):
    before, now = before.split(), now.split()
    positional = [name.rstrip("?") for name in before if name[0] not in "!*"]
    kept = all(name in now or f"{name}?" in now for name in before)
    added = [name for name in now if name not in before and name.rstrip("?") not in before]
    in_order = [name.rstrip("?") for name in now[: len(positional)]] == positional
    return kept and in_order and all(name.endswith("?") or name[0] == "*" for name in added)


@pytest.mark.parametrize(
    ("now", "verdict"),
    [("a b? c?", True), ("a? b?", True), ("a b", False), ("a c? b?", False), ("a b? c", False), ("a", False)],
)
def test_the_comparison_of_arguments(now, verdict):
    assert takes_the_same_calls("a b?", now) is verdict


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_name_imports_with_its_arguments(release):
    broken = []
    for module, names in RELEASES[release].items():
        for name, before in names.items():
            try:
                now = parameters(functools.reduce(getattr, name.split("."), importlib.import_module(module)))
            except (ImportError, AttributeError):
                broken.append(f"{module}.{name} is gone")
                continue
            if before is not None and (now is None or not takes_the_same_calls(before, now)):
                broken.append(f"{module}.{name} took ({before}) and takes ({now})")
    assert not broken, "\n".join(broken)


def test_the_table_holds_only_released_names():
    modules = {module: names for release in RELEASES.values() for module, names in release.items()}
    assert moved.MODULES.keys() <= modules.keys()
    assert all(old.rpartition(".")[2] in modules[old.rpartition(".")[0]] for old in moved.NAMES)


def test_old_paths_work_in_each_form_of_import_and_bring_no_torch():
    program = """
import sys
import launcher.session
from launcher import servable
from launcher.plan import Plan, prepare
from shard.models.spec import *
from shard.models import neuron_support
from shard.checkpoint import spec
assert ModelSpec is spec.ModelSpec and callable(prepare) and neuron_support.FAMILIES
assert servable.make_servable and launcher.session.Session and not hasattr(servable, "nothing")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.slow
def test_a_moved_module_still_runs_as_a_program():
    command = [sys.executable, "-m", "shard.models.convert_tokenizer"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "required positional arguments" in ended.stdout
