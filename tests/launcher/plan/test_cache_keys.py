"""An entry of the cache is used again only by the code and the libraries that made it."""

import json
import shutil
import subprocess
import sys

import pytest

from shard.artifact.provenance import reached_from
from tests.support.checkpoints import to_pickle
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow

# Names the entries that a start would use. The jobs only leave files of the right names.
ENTRIES = """
import json, shutil, sys
from pathlib import Path
from launcher.process import children
def job(name, argv, env=None):
    module, out = argv[2], Path(argv[4])
    if module.endswith("convert"):
        shutil.copy(sys.argv[2], out)
    else:
        (out / "graph.neff").write_text("graph")
children.run_child = job
from launcher.plan.preparation import prepare
from launcher.settings.options import Options
config = prepare(Options(sys.argv[1], emulate=True, neuron_engine="native")).config
weights = Path(config.model_dir, "model.safetensors").resolve().parent
print(json.dumps({"views": config.model_dir, "weights": str(weights), "compiled": config.compiled_dir}))
"""


@pytest.fixture
def remade_after(copy_of, tiny_model, tmp_path):
    """Takes files to add to in a second installation, and gives the kinds of entry that it makes anew."""
    to_pickle(model := copy_of())

    def entries(folder, changes):
        for package in ("shard", "launcher"):
            shutil.copytree(ROOT / package, folder / package, copy_function=shutil.copyfile)
        for name, text in changes.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open("a") as file:
                file.write(text)
        argv = [sys.executable, "-c", ENTRIES, model, tiny_model() / "model.safetensors"]
        done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def remade(changes):
        first, second = entries(tmp_path / "first", {}), entries(tmp_path / "second", changes)
        return {kind for kind in first if first[kind] != second[kind]}

    return remade


@pytest.mark.parametrize(
    ("file", "kinds"),
    [
        ("shard/backends/neuron/native/trunk.py", {"compiled"}),
        ("shard/jobs/convert.py", {"weights", "views"}),
        ("shard/checkpoint/tokenizer.py", {"views"}),
    ],
)
def test_changed_code_makes_its_entries_again(file, kinds, remade_after):
    assert remade_after({file: "CHANGED = True\n"}) >= kinds


def test_another_release_of_a_library_makes_the_conversions_again_and_compiles_nothing(remade_after):
    release = {"safetensors-99.dist-info/METADATA": "Name: safetensors\nVersion: 99\n"}
    assert remade_after(release) == {"weights", "views"}


def test_a_reinstall_elsewhere_with_changes_to_serving_alone_makes_nothing_again(remade_after):
    serving = ("launcher/front/app.py", "shard/engine/engine.py", "shard/sampling/sampler.py")
    assert remade_after(dict.fromkeys(serving, "CHANGED = True\n")) == set()


@pytest.mark.parametrize(
    ("start", "reached"),
    [
        ("launcher.plan.model_folder", "shard/jobs/merge.py"),
        ("launcher.plan.model_folder", "shard/jobs/convert_tokenizer.py"),
        ("shard.jobs.compile", "shard/backends/neuron/library/model.py"),
        ("shard.jobs.compile", "shard/emulator/compiler.py"),
        ("shard.jobs.compile", "shard/backends/neuron/native/encoder_graph.py"),
        ("shard.jobs.compile", "shard/model/blocks/mlp.py"),
    ],
)
def test_jobs_and_late_imports_count_as_code(start, reached):
    assert reached in reached_from([start])


def test_every_module_of_ours_that_python_loads_for_a_job_counts():
    script = "import sys, shard.jobs.compile, shard.jobs.name_graphs\n"
    script += "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('shard')), sep='\\n')"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    counted = {str(ROOT / name) for name in reached_from(["shard.jobs.compile", "shard.jobs.name_graphs"])}

    assert set(done.stdout.splitlines()) <= counted
