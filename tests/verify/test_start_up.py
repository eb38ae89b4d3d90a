"""A device that computes wrongly does not serve, and where its reference answers come from."""

import itertools
import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from launcher.commands.export import export
from launcher.plan.planner import Planner
from shard import main
from shard.artifact.integrity import ANSWERS
from shard.backends.differences import error_beyond_storage, relative_error
from shard.backends.load import load_backend
from shard.backends.neuron.native.device import Device
from shard.emulator import operations
from shard.engine.device import Device as DeviceThread
from shard.types import SetupError
from shard.verify import answers
from shard.verify.answers import find_answers
from shard.verify.start_up import check_answers
from tests.answering import models as encoders
from tests.artifact.pin_exports import EXPORTS
from tests.support import native, neuron
from tests.support.adapters import write_adapter
from tests.support.checkpoints import options, plan
from tests.support.models import FEATURED, featured_model
from tests.support.recent_models import RECENT, WITH_NEW_BLOCKS
from tests.support.servers import run_command, serving

SMALL = {"max_batch_size": 2, "max_total_tokens": 48}
WRONG_EXP = """
import sys
if "shard" in sys.orig_argv:
    sys.path.insert(0, "")
    from shard.emulator import operations
    operations.ELEMENTWISE["Exp"] = lambda x: (x / 2).exp()
"""


@pytest.fixture
def wrong_exp(monkeypatch):
    monkeypatch.setitem(operations.ELEMENTWISE, "Exp", torch.exp2)


@pytest.fixture
def computed(monkeypatch):
    """The adapters of each run of the reference, with 0 for the model itself."""
    runs, compute = [], answers.expected_logits

    def noted(config, places):
        runs.append({place.adapter for place in places})
        return compute(config, places)

    monkeypatch.setattr(answers, "expected_logits", noted)
    return runs


def start(config):
    """As a shard does, up to the moment when it would bind its socket."""
    return main._load(config, DeviceThread(60), load_backend)


@pytest.mark.slow
def test_with_default_settings_a_wrong_exp_does_not_serve_unless_overridden(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_EXP)
    flags, env = ["--model-id", tiny_model("qwen3"), "--emulate"], {"PYTHONPATH": tmp_path, "PORT": 0}

    done = run_command("serve", *flags, env=env)

    last = done.stderr.splitlines()[-1] if done.stderr else done.stdout.splitlines()[-1]
    assert done.returncode == 1
    for words in ("The graph trunk-", "have an error of 0.", "explains 0.15", "--no-check-answers"):
        assert words in last
    with serving(*flags, "--no-check-answers", env=env) as server:
        assert server.generate("Hello", max_new_tokens=2).status_code == 200
        assert "a device that computes wrongly will serve" in server.output()


@pytest.mark.usefixtures("machine", "jobs", "wrong_exp")
@pytest.mark.parametrize("name", ["native-llama", "encoder-bert"])
def test_an_artifact_from_before_the_answers_is_held_to_them_too(name):
    config = plan(EXPORTS / "807a4c4" / name, emulate=True).config
    with pytest.raises(SetupError, match=r"The graph (trunk|prompt)-\S+ .*does not compute this model"):
        start(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        *itertools.product([name for name in FEATURED if name not in RECENT], [None, "int8"]),
        *itertools.product(WITH_NEW_BLOCKS, ["int8"]),
    ],
)
def test_a_sound_device_serves_every_family(family, quantize):
    fields = {"num_cores": 2, **native.PLAIN_GRAPHS, "dtype": "bfloat16", "quantize": quantize}
    config, backend = (
        native.settings(featured_model(family), **fields)[0],
        native.load(featured_model(family), **fields),
    )
    assert check_answers(config, backend, find_answers(config)).errors


def test_slots_far_longer_than_the_probes_take_a_few_calls_a_graph(tiny_model):
    folder = tiny_model(max_position_embeddings=4096)
    fields = {
        "max_total_tokens": 4096,
        "max_input_tokens": 9,
        "max_batch_size": 2,
        "speculate": 0,
        **native.DEFAULT_GRAPHS,
    }
    config, backend = native.settings(folder, **fields)[0], native.load(folder, shortlist=False, **fields)

    with native.recording() as runs:
        judge = check_answers(config, backend, find_answers(config))

    assert set(judge.errors) == {shape.name for shape in backend.calls.device.shapes}
    assert sum(shape.kind == "trunk" for shape, _ in runs) < 8 * len(backend.calls.device.by_kind["trunk"])
    assert "run" not in vars(backend.calls.device)


@pytest.mark.parametrize(
    ("family", "graph"), [("llama", None), ("gpt2", None), ("llama", "prompt"), ("llama", "decode")]
)
def test_the_librarys_buckets_beyond_the_probes_are_tied_to_them(tiny_model, family, graph):
    folder = tiny_model(family, max_position_embeddings=600)
    fields = {"max_total_tokens": 600, "max_input_tokens": 100, "max_batch_size": 2}
    config, backend = neuron.settings("double", folder, **fields)[0], neuron.load("double", folder, **fields)
    forward = backend._forward

    def faulty(ids, cache_ids, start_ids):
        is_hit = cache_ids.max() > 512 and graph == ("prompt" if ids.shape[1] > 1 else "decode")
        return forward(ids // 2 if is_hit else ids, cache_ids, start_ids)

    backend._forward = faulty
    if graph:
        with pytest.raises(SetupError, match=f"{graph}-600"):
            check_answers(config, backend, find_answers(config))
    else:
        assert {"prompt-600", "decode-512", "decode-600"} < set(
            check_answers(config, backend, find_answers(config)).errors
        )
    assert backend._forward is faulty


@pytest.mark.usefixtures("machine", "jobs")
class TestWhereTheAnswersComeFrom:
    def test_an_export_stores_them_and_only_adapters_are_computed_later(
        self, tiny_model, tmp_path, machine, computed
    ):
        room = {"given": {"max_loras": 2, "max_lora_rank": 8}, "neuron_engine": "native"}
        export(options(tiny_model(), emulate=True, **SMALL, **room), tmp_path / "artifact")
        assert computed == [{0}]
        assert (
            f"compiled/{ANSWERS}"
            in json.loads((tmp_path / "artifact/neuron-shard.json").read_text())["files"]
        )
        shutil.rmtree(machine.cache)
        config = plan(tmp_path / "artifact", emulate=True).config
        start(config)
        assert computed == [{0}]

        both = tuple((f"r{r}", str(write_adapter(tmp_path / f"r{r}", tiny_model(), r=r))) for r in (2, 4))
        for adapters in (both, both, both[::-1]):
            start(replace(config, lora_adapters=adapters))
        assert computed == [{0}, {1, 2}, {1, 2}]

    def test_the_cache_keeps_them_through_other_paths_until_the_weights_change(
        self, tiny_model, tmp_path, computed
    ):
        folder = shutil.copytree(tiny_model(), tmp_path / "model")
        pinned = shutil.copytree(folder, tmp_path / "pinned", ignore=shutil.ignore_patterns("*.safetensors"))
        (pinned / "model.safetensors").symlink_to(folder / "model.safetensors")
        first, again = (find_answers(native.settings(each)[0]) for each in (folder, pinned))
        assert len(computed) == 1
        shutil.copy(tiny_model(initializer_range=0.15) / "model.safetensors", folder)

        changed = find_answers(native.settings(folder)[0])

        np.testing.assert_array_equal(first["logits.0"], again["logits.0"])
        assert np.abs(first["logits.0"] - changed["logits.0"]).max() > 0.1

    def test_those_of_another_revision_are_computed_anew(self, tiny_model, tmp_path, computed):
        save_file({"revision": np.array([99])}, tmp_path / ANSWERS)
        assert "columns" in find_answers(native.settings(tiny_model(), compiled_dir=str(tmp_path))[0])
        assert computed == [{0}]

    def test_an_encoders_export_needs_no_transformers_to_be_checked(self, tmp_path, monkeypatch):
        folder = encoders.write_encoder(tmp_path / "model", "bert")
        export(options(folder, emulate=True, max_input_tokens=160), tmp_path / "artifact")
        monkeypatch.setattr(answers, "encoder_reference", None)
        config = plan(tmp_path / "artifact", emulate=True).config
        start(config)
        with (
            mock.patch.dict(operations.ELEMENTWISE, Exp=torch.exp2),
            pytest.raises(SetupError, match="not compute"),
        ):
            start(config)

    def test_a_host_too_small_for_transformers_serves_with_a_warning(self, tiny_model, machine):
        machine.set_memory(64, 1e-5)
        with neuron.using("double"):
            planner = Planner(options(tiny_model("gpt2"), emulate=True), "serve")
        assert not planner.config.check_answers
        assert "not held to it" in planner.findings["reference answers"].detail


def test_export_can_do_without_them(tiny_model, tmp_path):
    flags = ["--emulate", "--neuron-engine", "native", "--few-graphs", "--no-shortlist", "--no-check-answers"]
    done = run_command("export", "--model-id", tiny_model(), *flags, "--output", tmp_path / "artifact")
    assert "none are stored" in done.stderr
    kinds = sorted(path.name.partition("-")[0] for path in (tmp_path / "artifact/compiled").iterdir())
    assert kinds == ["clear", "graphs.json", *["head"] * 3, "neuron", "trunk", "trunk"]


def test_the_probes_pass_a_sliding_window(tiny_model, monkeypatch):
    folder = tiny_model("mistral", sliding_window=400, max_position_embeddings=1024)
    fields = {"max_total_tokens": 1024, "few_graphs": True, **native.DEFAULT_GRAPHS}
    run = Device.run

    def unbounded(device, shape, feeds, **options):
        """No end lies so far from a block that the window hides any of it."""
        ends = {name: np.minimum(feed, 128) for name, feed in feeds.items() if name.endswith("_ends0")}
        return run(device, shape, feeds | ends, **options)

    monkeypatch.setattr(Device, "run", unbounded)
    with pytest.raises(SetupError, match="does not compute this model"):
        start(native.settings(folder, max_batch_size=1, shortlist=False, **fields)[0])


def test_a_nan_that_only_a_full_batch_gives_names_its_graph(tiny_model, monkeypatch):
    run = Device.run

    def faulty(device, shape, feeds, *more, **options):
        outputs = run(device, shape, feeds, *more, **options)
        return [outputs[0] * np.nan] if shape.rows == 16 and max(feeds.get("spans", [0])) == 4 else outputs

    monkeypatch.setattr(Device, "run", faulty)
    with pytest.raises(SetupError, match="graph trunk-16x2-16 does not.*not finite.*neuron-shard verify"):
        start(native.settings(tiny_model(), **native.FEWEST_GRAPHS)[0])


def test_logits_with_gpt2s_offset_are_not_refused_for_being_held_in_bfloat16():
    chance = np.random.default_rng(0)
    expected, other = (chance.normal(-140, 1.7, 1024).astype(np.float32) for _ in range(2))
    held = torch.from_numpy(expected).bfloat16().float().numpy()
    assert relative_error(held, expected) > 0.15
    assert error_beyond_storage(held, expected, "bfloat16") < 0.02
    assert error_beyond_storage(other, expected, "bfloat16") > 1


def test_weights_with_a_nan_are_not_laid_at_the_devices_door(tiny_model, tmp_path):
    folder = neuron.edited_copy(
        tiny_model(), tmp_path / "m", None, lambda w: w["model.norm.weight"].fill_(np.nan)
    )
    with pytest.raises(SetupError, match="no device involved.*NaN weights"):
        start(native.settings(folder, **native.FEWEST_GRAPHS)[0])


def test_one_windows_nan_costs_an_encoders_other_windows_nothing(tmp_path):
    encoder = encoders.load(encoders.write_encoder(tmp_path / "model", "bert"), "neuron", tmp_path, length=16)
    good, bad = (np.array([[2, token, 3], [0, 0, 0]], np.int32) for token in (9, 7))
    embed = encoder._embeddings.of
    encoder._embeddings.of = lambda window: embed(window) * (np.inf if window is bad else 1)

    given = encoder.encode([good, bad, good])

    assert np.isnan(given[1]).all()
    np.testing.assert_array_equal(given[::2], encoder.encode([good]) * 2)
