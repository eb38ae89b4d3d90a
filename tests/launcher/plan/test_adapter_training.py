"""An adapter must meet the weights that it was trained with."""

import shutil

import pytest
import torch

from launcher.commands.export import export
from launcher.plan.planner import Planner
from launcher.plan.preparation import prepare
from shard.types import SetupError
from tests.support.adapters import options_for, verdict
from tests.support.checkpoints import assert_says, edit_tensors, to_pickle
from tests.support.models import Oracle

EMULATED = "--emulate", "--max-total-tokens", "32", "--max-batch-size", "1"
ROOM = "--max-loras", "1", "--max-lora-rank", "4"
CONFIRM = "--confirm-adapters", "mine"


@pytest.mark.parametrize("exported", [False, True], ids=["merged at load", "exported, twice"])
def test_an_adapter_is_not_stacked_on_a_merged_one(adapter, tiny_model, tmp_path, exported):
    merged = model = adapter("merged")
    for name in ("first", "second") if exported else ():
        export(options_for(model, *EMULATED, *ROOM), model := tmp_path / name)
    flags = EMULATED if exported else ()

    for folder in (adapter(), merged):
        status, text = verdict(model, folder, *flags)
        assert status == "fail"
        assert_says(text, "'mine'", f"on top of {merged}", f"pass {tiny_model()} as --model-id")
    assert verdict(model, adapter("later", base_model_name_or_path=str(merged)), *flags)[0] == "ok"


def test_an_adapter_in_its_bases_folder_is_not_applied_twice(adapter, tiny_model, tmp_path):
    folder = adapter(base_model_name_or_path=str(tmp_path / "mine"))
    shutil.copytree(tiny_model(), folder, dirs_exist_ok=True)

    status, text = verdict(folder, folder)
    assert status == "fail" and "pass the weights without that adapter as --model-id" in text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("change", "status"), [(0, "ok"), (0.01, "fail")])
def test_a_local_base_is_compared_however_it_is_stored(adapter, tiny_model, tmp_path, change, dtype, status):
    trained_on = Oracle(tiny_model()).model.to(dtype)
    trained_on.model.layers[-1].mlp.down_proj.weight.data[-1] += change  # the rest was frozen
    trained_on.save_pretrained(tmp_path / "split", max_shard_size="50KB")
    assert len(list((tmp_path / "split").glob("*.safetensors"))) > 1
    assert verdict(tiny_model(), adapter(base_model_name_or_path="../split"))[0] == status


def test_a_local_base_that_cannot_be_compared_is_confirmed_only_by_being_served(adapter, copy_of, tiny_model):
    to_pickle(pickled := copy_of())
    folder = adapter(base_model_name_or_path=str(pickled))
    assert [verdict(model, folder)[0] for model in (pickled, tiny_model())] == ["ok", "fail"]


def test_an_artifact_stands_for_a_base_that_cannot_be_compared(adapter, copy_of, tmp_path):
    to_pickle(pickled := copy_of())
    export(options_for(pickled, *EMULATED, *ROOM), artifact := tmp_path / "artifact")
    assert verdict(artifact, adapter(base_model_name_or_path=str(pickled)), *EMULATED)[0] == "ok"


def test_naming_no_base_is_not_naming_the_working_folder(adapter, monkeypatch):
    monkeypatch.chdir(adapter("merged"))
    assert verdict(".", adapter(base_model_name_or_path=None))[0] == "fail"


def test_a_local_base_is_compared_with_a_hub_model_once_that_is_downloaded(adapter, hub, copy_of, tiny_model):
    other = copy_of()
    edit_tensors(other, lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    hub.publish("org/same", tiny_model())
    hub.publish("org/other", other)
    flags = "--lora-adapters", f"mine={adapter()}"

    assert len(prepare(options_for("org/same", *flags)).config.lora_adapters) == 1
    with pytest.raises(SetupError, match="'mine'.*the served model is org/other"):
        prepare(options_for("org/other", *flags))


@pytest.mark.parametrize("named", ["meta-llama/Llama-3.1-8B-Instruct", "/scratch/Llama-3.1-8B", "", None])
def test_a_base_that_nothing_confirms_is_refused_until_the_user_does(adapter, copy_of, named):
    model, folder = copy_of(name="Llama-3.1-8B"), adapter(base_model_name_or_path=named)

    status, text = verdict(model, folder)
    assert status == "fail"
    assert_says(text, "'mine'", named or "names no base", "--confirm-adapters mine")
    assert verdict(model, folder, *CONFIRM)[0] == "ok"
    for same in ("meta-llama/Llama-3.1-8B", str(model)):
        assert verdict(model, adapter(str(len(same)), base_model_name_or_path=same))[0] == "ok"


def test_only_an_adapter_that_is_loaded_can_be_confirmed(adapter, tiny_model):
    status, text = verdict(tiny_model(), adapter(), "--confirm-adapters", "mien")
    assert status == "fail" and "--confirm-adapters names mien" in text


def test_a_revision_that_is_not_the_served_one_is_refused(adapter, hub, tiny_model, copy_of):
    hub.publish("org/base", tiny_model())
    hub.publish("org/base", tiny_model(), revision="v1")
    commit = hub.publish("org/base", copy_of(), revision="v2")
    for folder in (
        *(adapter(name, base_model_name_or_path="org/base", revision=name) for name in ("v2", commit[:8])),
        adapter(base_model_name_or_path=f"/trainer/models--org--base/snapshots/{commit}"),
    ):
        status, text = verdict("org/base", folder)
        assert status == "fail" and "of its base, which may not be the one that is served" in text
        assert verdict("org/base", folder, "--revision", "v2")[0] == "ok"
        assert verdict("org/base", folder, *CONFIRM)[0] == "ok"
    assert verdict("org/base", adapter("v1", base_model_name_or_path="org/base", revision="v1"))[0] == "ok"


def test_a_folder_is_not_known_to_hold_a_revision(adapter, copy_of):
    status, text = verdict(copy_of(name="base"), adapter(base_model_name_or_path="org/base", revision="v2"))
    assert status == "fail" and "revision 'v2' of its base" in text


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_room_is_refused_for_a_family_that_takes_no_adapter(machine, tiny_model, family):
    found = Planner(options_for(tiny_model(family), *EMULATED, *ROOM), "doctor").findings["adapters"]
    assert found.status == "fail" and f"cannot be honoured for this {family} model" in found.detail
