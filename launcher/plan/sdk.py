"""Whether the installed Neuron packages belong to one SDK release. This process imports none of them."""

import hashlib
import re
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import NamedTuple

from launcher.plan.finding import Finding, ok, skip, warn
from launcher.process.children import python_module, run_child
from shard import __version__
from shard.backends.neuron.runtime import put_sdk_on_path
from shard.config import NeuronEngine, NeuronRuntime, ShardConfig
from shard.system.neuron_packages import check_no_sdk, library_source, real_package, source_to_emulate
from shard.types import SetupError

PACKAGES = ("transformers-neuronx", "neuronx-cc", "libneuronxla", "torch-neuronx")

COMPILER = "neuronx-cc"
OLDEST = "2.21"  # the first that compiles without a device
LAST_SUPPORTED = "2.25.0"  # AWS dropped transformers-neuronx after it

# After AWS's own release manifest: the SDK, then PACKAGES in order.
# A version of torch-neuronx begins with that of its torch, and a dash is a package that the release lacks.
_TABLE = """
2.15.0  0.8.268     2.11.0.34      0.5.538               1.13.1.1.12.0
2.15.1  0.8.268     2.11.0.34      0.5.570               1.13.1.1.12.1
2.15.2  0.8.268     2.11.0.35      0.5.570               1.13.1.1.12.1
2.16.0  0.9.474     2.12.54.0      0.5.669               1.13.1.1.13.0
2.16.1  0.9.474     2.12.68.0      0.5.669               1.13.1.1.13.0
2.17.0  0.9.474     2.12.68.0      0.5.809               1.13.1.1.13.1
2.18.0  0.10.0.21   2.13.66.0      0.5.971,2.0.965       1.13.1.1.14.0,2.1.2.2.1.0
2.18.1  0.10.0.360  2.13.68.0      0.5.971,2.0.965       1.13.1.1.14.0,2.1.2.2.1.0
2.18.2  0.10.0.360  2.13.72.0      0.5.971,2.0.965       1.13.1.1.14.0,2.1.2.2.1.0
2.19.0  0.11.351    2.14.213.0     0.5.1795,2.0.2335     1.13.1.1.15.0,2.1.2.2.2.0
2.19.1  0.11.351    2.14.227.0     0.5.1795,2.0.2335     1.13.1.1.15.0,2.1.2.2.2.0
2.20.0  0.12.313    2.15.128.0     0.5.2978,2.0.4115.0   1.13.1.1.16.0,2.1.2.2.3.0
2.20.1  0.12.313    2.15.141.0     0.5.2978,2.0.4986.0   1.13.1.1.16.0,2.1.2.2.3.1
2.20.2  0.12.313    2.15.143.0     0.5.3278,2.0.5347.0   1.13.1.1.16.0,2.1.2.2.3.2
2.21.0  0.13.322    2.16.345.0     0.5.3388,2.1.681.0    1.13.1.1.17.0,2.1.2.2.4.0,2.5.1.2.4.0
2.21.1  0.13.380    2.16.372.0     0.5.3396,2.1.714.0    1.13.1.1.17.0,2.1.2.2.4.0,2.5.1.2.4.0
2.22.0  0.13.470    2.17.194.0     2.2.1630.0,0.5.3396   2.5.1.2.6.0
2.23.0  0.13.798    2.18.121.0     2.2.3493.0            2.5.1.2.7.5413,2.6.0.2.7.5413,2.6.0.2.7.0
2.24.0  0.13.985    2.19.8089.0    2.2.4410.0            2.5.1.2.8.6734,2.6.0.2.8.6734,2.7.0.2.8.6734
2.24.1  0.13.985    2.19.8089.0    2.2.4410.0            2.5.1.2.8.6734,2.6.0.2.8.6734,2.7.0.2.8.6734
2.25.0  0.13.1216   2.20.9961.0    2.2.8201.0            2.6.0.2.9.9357,2.7.0.2.9.9357
2.26.0  0.13.1315   2.21.18209.0   2.2.12677.0           2.6.0.2.10.13553,2.7.0.2.10.13553,2.8.0.2.10.13553
2.26.1  0.13.1315   2.21.33363.0   2.2.12677.0           2.6.0.2.10.16998,2.7.0.2.10.16998,2.8.0.2.10.16998
2.27.0  -           2.22.12471.0   2.2.14584.0           2.7.0.2.11.19912,2.8.0.2.11.19912,2.9.0.2.11.19912
2.28.0  -           2.23.6484.0    2.2.15515.0           2.7.0.2.12.22436,2.8.0.2.12.22436,2.9.0.2.12.22436
2.29.0  -           2.24.5133.0    2.2.16408.0           2.9.0.2.13.24727
2.29.1  -           2.24.8799.0    2.2.16408.0           2.9.0.2.13.26312
2.30.0  -           2.25.3371.0    2.2.16974.0,3.0.2891.0  2.9.0.2.14.27725
2.31.0  -           2.26.6360.0    2.2.17544.0,3.0.3854.0  2.9.0.2.15.32035
2.32.0  -           2.27.5334.0    3.0.5356.0            -
"""
COMPANIONS = ("torch", "transformers")
_LIBRARY = "transformers-neuronx"
_INDEX = "https://pip.repos.neuron.amazonaws.com"
# The Pythons that each set of packages is built for.
_PYTHONS_OF_LAST_SUPPORTED, _PYTHONS_OF_CURRENT = ((3, 10), (3, 11)), ((3, 11), (3, 12), (3, 13))


class Release(NamedTuple):
    sdk: str
    versions: dict[str, list[str]]  # where a package has several, the last goes with the newest torch

    @property
    def series(self) -> str:
        return self.sdk.rpartition(".")[0]


RELEASES = tuple(
    Release(
        sdk,
        {name: cell.split(",") if cell != "-" else [] for name, cell in zip(PACKAGES, cells, strict=True)},
    )
    for sdk, *cells in map(str.split, _TABLE.strip().splitlines())
)


def numbers(version: str) -> tuple[int, ...]:
    """The leading numbers of a version."""
    leading = re.match(r"[\d.]*", version)
    return tuple(int(part) for part in (leading[0] if leading else "").split(".") if part)


def _needed(engine: NeuronEngine, *names: str) -> list[str]:
    """Those that have a hand in building its graphs."""
    return [name for name in names if engine == "library" or name in (COMPILER, "torch")]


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
    installed = installed_packages()
    real = {name for name, version in installed.items() if not _is_placeholder(version)}
    return real >= {COMPILER, *installed.keys() & {"torch-neuronx"}} and _LIBRARY not in real


def _emulated_packages(engine: NeuronEngine) -> dict[str, str]:
    source = library_source() if engine == "library" else None
    if source is None:
        return {"emulator": __version__}
    digest = hashlib.sha256()  # a checkout of the library has no version of its own
    for path in sorted((source / "transformers_neuronx").rglob("*.py")):
        digest.update(path.read_bytes())
    return {"emulator": __version__, "transformers-neuronx": f"source-{digest.hexdigest()[:12]}"}


def install_command(versions: Mapping[str, str] | None = None, engine: NeuronEngine = "library") -> str:
    """For the given versions, or else the last SDK release that supports transformers-neuronx."""
    if versions is None:
        last = next(release for release in RELEASES if release.sdk == LAST_SUPPORTED)
        versions = {name: choices[-1] for name, choices in last.versions.items()} | {"transformers": "4.47.1"}
        versions = {name: versions[name] for name in versions if engine == "library" or name in PACKAGES[1:]}
    elif engine == "native":
        versions = {name: version for name, version in versions.items() if name == COMPILER}
    is_current = numbers(versions.get(COMPILER, "")) >= numbers(RELEASES[-1].versions[COMPILER][0])
    pythons = _PYTHONS_OF_CURRENT if is_current else _PYTHONS_OF_LAST_SUPPORTED
    named = " or ".join(f"{major}.{minor}" for major, minor in pythons)
    python = "" if sys.version_info[:2] in pythons else f"with Python {named}, "
    pins = " ".join(f"'{name}=={version}'" for name, version in versions.items())
    return f"{python}pip install --extra-index-url {_INDEX} {pins}"


def _fix_for(engine: NeuronEngine) -> str:
    as_one_set = f"install SDK {LAST_SUPPORTED} as one set: {install_command(engine=engine)}"
    if engine == "library":
        return as_one_set
    current = RELEASES[-1]
    compiler = install_command({COMPILER: current.versions[COMPILER][0]}, engine)
    return f"{as_one_set}. Or, without torch-neuronx and beside the runtime of SDK {current.sdk}: {compiler}"


def check_emulator(engine: NeuronEngine = "library", route: NeuronRuntime = "auto") -> Finding:
    if route == "libnrt":
        raise SetupError(
            "--neuron-runtime is libnrt, and the emulator stands in for torch-neuronx",
            "leave it out with --emulate; the graphs are the same on both routes.",
        )
    if engine == "library":
        return ok(f"emulated on the CPU, beneath the transformers-neuronx in {source_to_emulate()}")
    check_no_sdk()
    return ok("emulated on the CPU")


def check_packages(
    installed: Mapping[str, str], engine: NeuronEngine = "library", route: NeuronRuntime = "auto"
) -> Finding:
    """The native engine needs the compiler, and torch-neuronx only if that is its route to the runtime."""
    has_torch_neuronx = "torch-neuronx" in installed  # even a placeholder shows that it was meant to be used
    through_torch = engine == "library" or route == "torch-neuronx" or (route == "auto" and has_torch_neuronx)
    names = PACKAGES if engine == "library" else PACKAGES[1:] if through_torch else (COMPILER,)
    install = install_command(engine=engine)

    def refuse(cause: str) -> SetupError:
        return SetupError(cause, _fix_for(engine))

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
    wanted, torch = installed.get("torch-neuronx", ""), installed.get("torch", "none")
    if through_torch and numbers(wanted)[:2] != numbers(torch)[:2]:
        built_for = ".".join(wanted.split(".")[:2])
        raise refuse(f"torch-neuronx {wanted} is built for torch {built_for}, and torch {torch} is installed")
    if series is None or any(installed[n] not in _all_versions(n) for n in names):
        return warn(f"not every version is in our table: {listing}", f"if loading fails, {install}")
    shared = [release.sdk for release in RELEASES if all(release in releases for releases in known)]
    if engine == "library" and max(map(numbers, series)) > numbers(LAST_SUPPORTED):
        return warn(f"AWS does not support transformers-neuronx in SDK {max(series)}", install)
    release = f"Neuron SDK {' or '.join(shared)}" if shared else f"patch releases of SDK {max(series)}"
    return ok(release if through_torch else f"{release}, through libnrt")


def check_entry_points(config: ShardConfig, has_device: bool) -> Finding:
    """Whether the runtime has each name that the native engine calls. Only loading it can tell."""
    through_torch = config.neuron_runtime != "libnrt" and real_package("torch_neuronx")
    if not (through_torch or has_device):
        return skip("there is no device here, and compiling needs no runtime")
    put_sdk_on_path()
    run_child("check of the SDK", python_module("shard.jobs.entry_points", config.to_json()))
    return ok("the runtime has everything that the native engine calls")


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
        return f"from an SDK after {RELEASES[-1].sdk}"
    sdks = [release.sdk for release in _releases_of(name, version)]
    if not sdks:
        return "from no SDK that we know"
    return f"from SDK {sdks[0]}" + (f" to {sdks[-1]}" if len(sdks) > 1 else "")
