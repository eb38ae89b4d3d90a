"""Whether the installed Neuron packages belong to one SDK release. This process imports none of them."""

import hashlib
import re
import sys
from collections.abc import Mapping
from importlib import metadata

from launcher.preflight.finding import Finding, ok, skip, warn
from launcher.preflight.releases import LAST_SUPPORTED, OLDEST, PACKAGES, RELEASES, Release
from launcher.process.children import python_module, run_child
from shard import __version__
from shard.backends.neuron.runtime import put_sdk_on_path
from shard.config import NeuronEngine, ShardConfig
from shard.neuron_packages import check_no_sdk, library_source, real_package, source_to_emulate
from shard.types import SetupError

COMPANIONS = ("torch", "transformers")
_LIBRARY = "transformers-neuronx"
_INDEX = "https://pip.repos.neuron.amazonaws.com"
_NEWEST_PYTHON = (3, 11)


def numbers(version: str) -> tuple[int, ...]:
    """The leading numbers of a version."""
    leading = re.match(r"[\d.]*", version)
    return tuple(int(part) for part in (leading[0] if leading else "").split(".") if part)


def _needed(engine: NeuronEngine, *names: str) -> list[str]:
    return [name for name in names if engine == "library" or name not in (_LIBRARY, "transformers")]


def installed_packages(emulate: bool = False, engine: NeuronEngine = "library") -> dict[str, str]:
    """The versions of whatever has a hand in building the engine's graphs."""
    found = _emulated_packages(engine) if emulate else {}
    for name in _needed(engine, *(() if emulate else PACKAGES), *COMPANIONS):
        try:
            found[name] = metadata.version(name).partition("+")[0]
        except metadata.PackageNotFoundError:
            continue
    return found


def has_any_package() -> bool:
    return bool(set(PACKAGES) & set(installed_packages()))


def lacks_library(emulate: bool) -> bool:
    """Whether graphs can be built here, but not with transformers-neuronx. With no SDK, it is not known."""
    if emulate:
        return library_source() is None
    real = {name for name, version in installed_packages().items() if not _is_placeholder(version)}
    return "torch-neuronx" in real and _LIBRARY not in real


def _emulated_packages(engine: NeuronEngine) -> dict[str, str]:
    source = library_source() if engine == "library" else None
    if source is None:
        return {"emulator": __version__}
    digest = hashlib.sha256()  # a checkout of the library has no version of its own
    for path in sorted((source / "transformers_neuronx").rglob("*.py")):
        digest.update(path.read_bytes())
    return {"emulator": __version__, "transformers-neuronx": f"source-{digest.hexdigest()[:12]}"}


def install_command(versions: Mapping[str, str] | None = None, engine: NeuronEngine = "library") -> str:
    """For the given versions, or for the last SDK release that supports transformers-neuronx."""
    if versions is None:
        last = next(release for release in RELEASES if release.sdk == LAST_SUPPORTED)
        versions = {name: choices[-1] for name, choices in last.versions.items()} | {"transformers": "4.47.1"}
    pins = " ".join(f"'{name}=={version}'" for name, version in versions.items() if _needed(engine, name))
    python = "with Python 3.10 or 3.11, " if sys.version_info[:2] > _NEWEST_PYTHON else ""
    return f"{python}pip install --extra-index-url {_INDEX} {pins}"


def check_emulator(engine: NeuronEngine = "library") -> Finding:
    if engine == "library":
        return ok(f"emulated on the CPU, beneath the transformers-neuronx in {source_to_emulate()}")
    check_no_sdk()
    return ok("emulated on the CPU")


def check_packages(installed: Mapping[str, str], engine: NeuronEngine = "library") -> Finding:
    names, install = _needed(engine, *PACKAGES), install_command(engine=engine)

    def refuse(cause: str) -> SetupError:
        return SetupError(cause, f"install SDK {LAST_SUPPORTED} as one set: {install}")

    if hollow := [f"{n} {installed[n]}" for n in names if n in installed and _is_placeholder(installed[n])]:
        raise refuse(
            f"PyPI's empty placeholders are installed instead of AWS's packages: {', '.join(hollow)}"
        )
    if missing := [name for name in names if name not in installed]:
        raise refuse(f"The Neuron SDK is not installed: there is no {', '.join(missing)}")
    listing = "; ".join(f"{name} {installed[name]} is {_home(name, installed[name])}" for name in names)
    known = list(filter(None, (_releases_of(name, installed[name]) for name in names)))
    series = (
        set.intersection(*({release.series for release in releases} for releases in known)) if known else None
    )
    # The native engine may work with an SDK that is later than our table throughout.
    is_later = any(_is_later(name, installed[name]) for name in names)
    if series == set() or (is_later and (known or engine == "library")):
        raise refuse(f"The Neuron packages are not from one SDK release: {listing}")
    if series and max(map(numbers, series)) < numbers(OLDEST):
        raise refuse(f"Neuron SDK {max(series)} is older than {OLDEST}, the first that we can compile with")
    wanted, torch = installed["torch-neuronx"], installed.get("torch", "none")
    if numbers(wanted)[:2] != numbers(torch)[:2]:
        built_for = ".".join(wanted.split(".")[:2])
        raise refuse(f"torch-neuronx {wanted} is built for torch {built_for}, and torch {torch} is installed")
    if series is None or any(installed[n] not in _all_versions(n) for n in names):
        return warn(f"not every version is in our table: {listing}", f"if loading fails, {install}")
    shared = [release.sdk for release in RELEASES if all(release in releases for releases in known)]
    if engine == "library" and max(map(numbers, series)) > numbers(LAST_SUPPORTED):
        return warn(f"AWS does not support transformers-neuronx in SDK {max(series)}", install)
    return ok(f"Neuron SDK {' or '.join(shared)}" if shared else f"patch releases of SDK {max(series)}")


def check_entry_points(config: ShardConfig) -> Finding:
    """Whether the SDK has each name that the native engine calls. Only importing it can tell."""
    if not real_package("torch_neuronx"):
        return skip("there is no torch_neuronx here to import")
    put_sdk_on_path()
    run_child("check of the SDK", python_module("shard.jobs.entry_points", config.to_json()))
    return ok("the SDK has every function, operator and class that the native engine calls")


def _is_placeholder(version: str) -> bool:
    """They are numbered 0.1, 1.0 or 1.0.post1. A build from the library's source is 0.13.x."""
    return len(numbers(version)) < 3 and numbers(version) != (0, 13)


def _all_versions(name: str) -> list[str]:
    return [version for release in RELEASES for version in release.versions[name]]


def _line(name: str, version: str) -> tuple[int, ...]:
    """The part of a version that changes only with the SDK's series; empty where there is none."""
    parts = numbers(version)
    return {"neuronx-cc": parts[:2], "torch-neuronx": parts[3:5]}.get(name, ())


def _releases_of(name: str, version: str) -> list[Release]:
    exact = [release for release in RELEASES if version in release.versions[name]]
    line = _line(name, version)
    return exact or [r for r in RELEASES if line and line in (_line(name, v) for v in r.versions[name])]


def _is_later(name: str, version: str) -> bool:
    return _line(name, version) > max(_line(name, known) for known in _all_versions(name))


def _home(name: str, version: str) -> str:
    if _is_later(name, version):
        return f"from an SDK after {RELEASES[-1].sdk}, which has no transformers-neuronx"
    sdks = [release.sdk for release in _releases_of(name, version)]
    if not sdks:
        return "from no SDK that we know"
    return f"from SDK {sdks[0]}" + (f" to {sdks[-1]}" if len(sdks) > 1 else "")
