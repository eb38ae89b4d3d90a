"""Compiling to a folder, and loading from it."""

import json
import shutil
import subprocess
import sys

import pytest

from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.native import compiling, loading
from shard.backends.neuron.native.compiling import compile_graphs
from shard.backends.neuron.native.record import RECORD_FILE, GraphRecord
from tests.backends.contract import Driver
from tests.support import native
from tests.support.neuron import edited_copy

NEFF = "trunk-16x1-4.neff"


@pytest.fixture(scope="module")
def export(tiny_model, tmp_path_factory):
    """The folder, and the progress that was reported. The compiler is given config.json alone."""
    bare, folder, progress = tmp_path_factory.mktemp("config"), tmp_path_factory.mktemp("neffs"), []
    shutil.copy(tiny_model("llama") / "config.json", bare)
    compile_graphs(*native.settings(bare, num_cores=2), folder, 2, lambda *step: progress.append(step))
    return folder, progress


@pytest.fixture
def folder(export, tmp_path):
    return shutil.copytree(export[0], tmp_path / "neffs")


@pytest.fixture
def refusal(tiny_model, folder, monkeypatch):
    """Loads, and returns the refusal, which must come before the weights are opened."""
    monkeypatch.setattr(loading, "Weights", None)

    def refuse(model_dir=None, **fields):
        with pytest.raises(NeffMismatch) as caught:
            native.load(
                model_dir or tiny_model("llama"), compiled_dir=str(folder), **{"num_cores": 2, **fields}
            )
        return str(caught.value)

    return refuse


def edit_record(folder, edit):
    content = json.loads((folder / RECORD_FILE).read_text())
    edit(content["record"])
    (folder / RECORD_FILE).write_text(json.dumps(content))


@pytest.mark.slow
def test_an_export_reports_progress_and_records_each_neff(export):
    folder, progress = export
    record = GraphRecord.read(folder)
    assert progress == [(done, len(record.graphs)) for done in range(len(record.graphs) + 1)]
    assert {path.name for path in folder.iterdir()} == {RECORD_FILE, *(graph.file for graph in record.graphs)}
    assert (record.pool_tokens, record.drafts) == (256, 3)


@pytest.mark.parametrize(("speculate", "pool"), [(0, 256), (2, 72)])
def test_loading_writes_no_graph_even_for_fewer_drafts_or_a_smaller_pool(
    tiny_model, folder, monkeypatch, speculate, pool
):
    monkeypatch.setattr(compiling, "written", None)
    monkeypatch.setattr(compiling, "open_compiler", None)
    fields = {"num_cores": 2, "speculate": speculate, "prompt_buckets": None, "decode_buckets": None}
    backend = native.load(
        tiny_model("llama"), compiled_dir=str(folder), max_batch_total_tokens=pool, **fields
    )
    assert (backend.capabilities.max_drafts, backend.capabilities.pool.tokens) == (speculate, pool)
    native.exercise(Driver(backend, tiny_model("llama")))


def test_an_export_serves_other_weights_and_another_rope_base(tiny_model, folder):
    other = tiny_model("llama", rope_theta=777.0, initializer_range=0.15)
    native.exercise(Driver(native.load(other, compiled_dir=str(folder), num_cores=2), other))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"num_cores": 4}, "--num-cores 2, not 4"),
        ({"max_batch_size": 2}, "--max-batch-size 4, not 2"),
        ({"max_total_tokens": 48, "decode_buckets": None}, "--max-total-tokens 64, not 48"),
        ({"dtype": "bfloat16"}, "--dtype float32, not bfloat16"),
        ({"quantize": "int8"}, "--quantize None, not int8"),
        ({"speculate": 4}, "--speculate up to 3, not 4"),
        ({"block_size": 8}, "--block-size 4, not 8"),
        ({"max_batch_total_tokens": 257}, "--max-batch-total-tokens up to 256, not 260"),
    ],
)
def test_other_settings_are_refused_by_name(refusal, fields, words):
    assert words in refusal(**fields)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rms_norm_eps": 0.5}, "norm_epsilon"),
        ({"num_hidden_layers": 1}, "num_layers 2, not 1"),
        ({"model_type": "mistral", "sliding_window": 5}, "sliding_windows [None, None], not [5, 5]"),
    ],
)
def test_another_model_is_refused_by_name(refusal, tiny_model, tmp_path, change, words):
    assert words in refusal(edited_copy(tiny_model("llama"), tmp_path / "model", lambda c: c.update(change)))


def test_a_missing_neff(refusal, folder):
    (folder / NEFF).unlink()
    assert f"{NEFF} is missing" in refusal()


def test_a_neff_in_the_place_of_another(refusal, folder):
    shutil.copy(folder / "trunk-16x2-16.neff", folder / NEFF)
    assert f"{NEFF} is damaged" in refusal()


def test_a_missing_record(refusal, folder):
    (folder / RECORD_FILE).unlink()
    assert f"no {RECORD_FILE}" in refusal()


def test_a_record_that_is_cut_short(refusal, folder):
    (folder / RECORD_FILE).write_bytes((folder / RECORD_FILE).read_bytes()[:500])
    assert f"{RECORD_FILE} is damaged" in refusal()


def test_a_record_that_lacks_a_field(refusal, folder):
    edit_record(folder, lambda record: record["graphs"][1].pop("outputs"))
    assert "damaged at record.graphs.1.outputs" in refusal()


def test_a_record_whose_inputs_changed_places(refusal, folder):
    edit_record(folder, lambda record: record["graphs"][0]["inputs"].reverse())
    assert "does not match its checksum" in refusal()


def test_another_layout_revision_even_with_other_fields(refusal, folder):
    edit_record(folder, lambda record: record.update(layout_revision=99, graphs="elsewhere"))
    assert "revision 99, and this release loads revision 3" in refusal()


def test_a_sound_record_of_other_weights(refusal, folder):
    record = GraphRecord.read(folder)
    inputs = record.graphs[0].inputs
    inputs[-2] = inputs[-2]._replace(name="0.unheard_of")
    record.write(folder)
    assert "takes 0.unheard_of" in refusal()


def test_a_sound_record_whose_cache_has_fewer_blocks_than_this_release_would_use(refusal, folder):
    record = GraphRecord.read(folder)
    record.model_copy(update={"pool_tokens": 512}).write(folder)
    assert "takes 0.keys as f32[65, 4, 1, 12]" in refusal(max_batch_total_tokens=512)


@pytest.mark.slow
def test_the_engine_imports_no_library_and_its_profile_and_costs_no_torch(tiny_model):
    script = """
import sys
from shard.backends.neuron.native import estimates, profile, record
import shard.backends.costs
assert "torch" not in sys.modules
from shard.backends.load import load_backend
from tests.support import native
load_backend(native.settings(sys.argv[1], **native.FEWEST_GRAPHS)[0]).warmup()
unwanted = ("transformers", "shard.backends.neuron.library")
assert not [name for name in sys.modules if name.startswith(unwanted)]
"""
    done = subprocess.run([sys.executable, "-c", script, tiny_model("llama")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
