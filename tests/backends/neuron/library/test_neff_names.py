"""Artifacts find their NEFFs by name, so the names that release eda1a6b gave must never change."""

import copy

import pytest

from shard.backends.neuron.library.compiling import missing_neffs
from tests.support import neuron
from tests.support.library_calls import PINNED_GRAPHS, library_calls


def name_of(case):
    return "-".join([case["family"], *case["model"], *(f"{k}={v}" for k, v in case["settings"].items())])


@pytest.fixture(params=PINNED_GRAPHS, ids=name_of)
def case(request):
    return request.param


@pytest.fixture
def settings(case, tiny_model):
    folder = tiny_model(case["family"], **copy.deepcopy(case["model"]))
    return neuron.settings("emulated", folder, **case["settings"])


def test_the_library_is_asked_for_the_same_graphs(case, settings):
    assert library_calls(settings[0]) == case["calls"]


@pytest.mark.slow
def test_the_graphs_keep_their_names(case, settings):
    with neuron.using("emulated"):
        names = missing_neffs(*settings)
    assert names == [f"{name}.neff" for name in case["neffs"]]
