"""Finds the Neuron SDK's packages and the source of transformers-neuronx, without importing them."""

import importlib.util
import os
import pkgutil
from pathlib import Path

from shard.types import SetupError

SDK_PACKAGES = ("torch_neuronx", "libneuronxla", "neuronxcc")  # what the emulator stands in for

_LIBRARY_URL = "https://github.com/aws-neuron/transformers-neuronx"
_LIBRARY_COMMIT = "1ade6d7"  # version 0.13, on which the tests run


def real_package(name: str) -> Path | None:
    """The folder of an importable package, unless it is a hollow placeholder like those on PyPI."""
    found = importlib.util.find_spec(name)
    for folder in (found and found.submodule_search_locations) or ():
        if any("version" not in module.name for module in pkgutil.iter_modules([folder])):
            return Path(folder)
    return None


def library_source() -> Path | None:
    """The folder that holds the `transformers_neuronx` which the emulator would run."""
    if installed := real_package("transformers_neuronx"):
        return installed.parent
    source = peers_folder() / "transformers-neuronx" / "src"
    return source if (source / "transformers_neuronx").is_dir() else None


def check_no_sdk() -> None:
    """The emulator may run only where it hides no part of a real SDK."""
    for package in SDK_PACKAGES:
        if folder := real_package(package):
            raise SetupError(
                f"--emulate was given, and the Neuron SDK is installed ({folder}); "
                "the emulator never stands in for it",
                "leave --emulate out, or use an environment without the Neuron SDK.",
            )


def source_to_emulate() -> Path:
    """`library_source`, if the emulator may run here."""
    check_no_sdk()
    source = library_source()
    if source is None:
        clone = peers_folder() / "transformers-neuronx"
        raise SetupError(
            "The emulator runs transformers-neuronx's own code, and none was found "
            "(PyPI's package of that name is an empty placeholder)",
            f"git clone {_LIBRARY_URL} {clone} && git -C {clone} checkout {_LIBRARY_COMMIT}",
        )
    return source


def peers_folder() -> Path:
    return Path(os.environ.get("NEURON_SHARD_PEERS") or "~/.cache/neuron-shard/peers").expanduser()
