"""Artifacts find their NEFFs by name, so the names that release eda1a6b gave must never change."""

import copy
import json
from pathlib import Path

import pytest

from shard.backends.neuron.library.compiling import missing_neffs
from tests.support import neuron

RECORDED = json.loads(Path(__file__).with_name("neff_names.json").read_text())


def name_of(case):
    return "-".join([case["family"], *case["model"], *(f"{k}={v}" for k, v in case["settings"].items())])


@pytest.mark.slow
@pytest.mark.parametrize("case", RECORDED, ids=name_of)
def test_the_graphs_keep_their_names(tiny_model, case):
    folder = tiny_model(case["family"], **copy.deepcopy(case["model"]))
    with neuron.using("emulated"):
        names = missing_neffs(*neuron.settings("emulated", folder, **case["settings"]))
    assert names == [f"{name}.neff" for name in case["neffs"]]
