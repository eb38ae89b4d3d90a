"""Folders as optimum-neuron exports them."""

import shutil

import pytest

from tests.support.checkpoints import (
    LFS_POINTER,
    assert_says,
    assert_serves_like,
    edit_json,
    finding,
    plan,
    refusal,
)
from tests.support.neuron import LIBRARIES, library_path, using

SECTION = {
    "task": "text-generation",
    "batch_size": 2,
    "num_cores": 2,
    "auto_cast_type": "fp32",
    "sequence_length": 64,
    "compiler_type": "neuronx-cc",
    "compiler_version": "2.16.372.0+4a9b2326",
    "checkpoint_id": None,
    "checkpoint_revision": None,
}


def compile_as_optimum(model_dir, family, out):
    """The library, called with the arguments that optimum-neuron 0.1.0 gives it."""
    from shard import emulator
    from shard.backends.neuron.library.model import library_module

    emulator.activate()
    settings = library_module("config")
    neuron, shape = {"fuse_qkv": True, "attention_layout": "HSB"}, {"n_positions": 64}
    if family == "mistral":
        neuron["continuous_batching"] = settings.ContinuousBatchingConfig(batch_size_for_shared_caches=2)
        shape = {"n_positions": [64], "context_length_estimate": [64]}
    name = {"mistral": "MistralForSampling", "gpt2": "GPT2ForSampling", "opt": "OPTForSampling"}[family]
    model = getattr(library_module(f"{family}.model"), name).from_pretrained(
        str(model_dir),
        batch_size=2,
        tp_degree=2,
        amp="f32",
        neuron_config=settings.NeuronConfig(**neuron),
        **shape,
    )
    if family == "mistral":
        model.config.rope_theta = 500000.0  # as transformers 4, which it requires, would have it
    model.to_neuron()
    model.save(str(out))


@pytest.fixture
def optimum_export(copy_of, tmp_path):
    def make(family="mistral", **section):
        checkpoint = copy_of(family, name="export/checkpoint")
        folder = checkpoint.parent
        for path in checkpoint.glob("tokenizer*"):
            shutil.move(path, folder)
        shutil.copy(checkpoint / "config.json", folder)
        edit_json(folder / "config.json", neuron=SECTION | section)
        (folder / "compiled").mkdir()
        (folder / "compiled/0123456789abcdef0123.neff").write_text("another graph")
        return folder

    return make


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("family", ["mistral", "gpt2", "opt"])
def test_neffs_that_match_are_used(family, library, optimum_export, tiny_model, jobs):
    library_path(library)
    folder = optimum_export(family)
    with using(library):
        compile_as_optimum(tiny_model(family), family, folder / "compiled")
        config = plan(folder, emulate=True).config

        assert plan(folder, emulate=True).config == config
        assert (config.compiled_dir, jobs) == (str(folder / "compiled"), ["name_graphs"])
        assert_serves_like(config, tiny_model(family))


@pytest.mark.parametrize(
    ("section", "flags", "why"),
    [
        ({}, {}, "2 of the 2 graphs that this transformers-neuronx builds are not among them"),
        ({"family": "llama"}, {}, "optimum-neuron built llama with graph code of its own"),
        ({"compiler_version": "2.12.68.0+4480452af"}, {}, "it was compiled by neuronx-cc 2.12.68.0"),
        ({}, {"num_cores": 1}, "num_cores is 1 (from --num-cores) and 2 in the export"),
    ],
)
def test_otherwise_we_say_why_and_compile_its_shape(
    section, flags, why, inf2, optimum_export, tiny_model, logs
):
    config = plan(optimum_export(**section), **flags).config

    assert_says("\n".join(logs), why)
    assert (config.max_batch_size, config.max_total_tokens, config.dtype) == (2, 64, "float32")
    assert config.compiled_dir.startswith(str(inf2.cache))
    assert_serves_like(config, tiny_model(section.get("family", "mistral")))


def test_neffs_left_as_lfs_pointers_are_named(inf2, optimum_export, tiny_model):
    folder = optimum_export()
    compile_as_optimum(tiny_model("mistral"), "mistral", folder / "compiled")
    for path in (folder / "compiled").iterdir():
        path.write_text(LFS_POINTER)

    assert_says(refusal(folder), ".neff is a Git LFS pointer")


def test_an_export_without_a_checkpoint_takes_the_weights_that_it_names(
    hub, inf2, optimum_export, tiny_model
):
    folder = optimum_export("llama", checkpoint_id="team/base", checkpoint_revision="v1")
    shutil.rmtree(folder / "checkpoint")
    assert_says(refusal(folder), "keeps its weights elsewhere", "checkpoint/ folder")

    hub.publish("team/base", tiny_model(), revision="v1")
    assert_serves_like(plan(folder).config, tiny_model())


def test_an_export_for_nxd_supplies_its_shape(inf2, copy_of):
    folder = copy_of()
    edit_json(
        folder / "neuron_config.json", batch_size=3, sequence_length=128, tp_degree=2, torch_dtype="float16"
    )

    assert_says(finding("optimum export", folder), "compiled with NxD Inference")
    assert_says(finding("limits", folder), "3 slot(s) of 128 tokens", "float16")


def test_it_becomes_an_artifact_of_ours(exported, optimum_export, tiny_model):
    config = plan(exported(optimum_export())).config

    assert (config.max_batch_size, config.optimum_graphs) == (2, False)
    assert_serves_like(config, tiny_model("mistral"))


def test_an_unknown_setting_is_named(optimum_export):
    assert_says(refusal(optimum_export(auto_cast_type="fp8")), "optimum-neuron export", "'fp8'")
