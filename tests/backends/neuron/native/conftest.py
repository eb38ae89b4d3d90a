import ctypes
import gc
import os
from unittest import mock

import pytest

from shard.backends.neuron.native.sdk import libnrt_api, opening


@pytest.fixture
def libnrt(stand_in_sdk, monkeypatch):
    """This process has the stand-ins, and no torch-neuronx. `libnrt(name)` reads a count of libnrt.c."""
    library = ctypes.CDLL(str(stand_in_sdk.library), ctypes.RTLD_GLOBAL)
    gc.freeze()  # so that a collection is quick, and frees only what this test has made
    library.stand_in_reset()
    monkeypatch.setattr(libnrt_api, "LIBNRT", str(stand_in_sdk.library))
    monkeypatch.setattr(opening, "real_package", lambda name: None)
    monkeypatch.syspath_prepend(stand_in_sdk.folder)

    def total(name):
        return ctypes.c_int.in_dll(library, f"stand_in_{name}").value

    before = {name: total(name) for name in ("models", "tensors", "misuses", "runs", "kept_rings")}
    with mock.patch.dict(os.environ, PATH=stand_in_sdk.path):
        yield lambda name: total(name) - before[name]
    gc.collect()
    gc.unfreeze()
    assert total("misuses") == before["misuses"]
