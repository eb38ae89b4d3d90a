"""The compile cache: one entry for each model architecture and set of graphs, with a manifest of its own."""

import signal
from dataclasses import replace
from pathlib import Path

from loguru import logger

from launcher.plan.finding import Finding, warn
from launcher.plan.graphs import graphs_for
from launcher.plan.host import Host
from launcher.plan.memory import worker_bytes
from launcher.process.children import ChildFailed, python_module, run_child
from shard.artifact import cache
from shard.artifact.integrity import check_files
from shard.artifact.manifest import MANIFEST, FileRecord, Graphs, Manifest, differences
from shard.artifact.provenance import Maker
from shard.artifact.readers import Readers
from shard.backends.profiles import profile_of
from shard.checkpoint.architecture import fingerprint
from shard.checkpoint.source import Source
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.files import read_json
from shard.system.logs import phase
from shard.types import SetupError

_JOB = "shard.jobs.compile"

_KIND = "compiled"
_NAMES = "names.json"
_NEAREST_SHOWN = 3


def _key(spec: ModelSpec, graphs: Graphs) -> str:
    # The prompt limit reaches the graphs only through the buckets.
    return f"{fingerprint(spec.raw)}-{cache.digest(replace(graphs, max_input_tokens=1).stored())}"


def _maker() -> Maker:
    # The graphs record the SDK, torch and transformers. These two compute and store a graph's constants.
    return Maker((__name__, _JOB), ("numpy", "protobuf"))


def is_cached(spec: ModelSpec, graphs: Graphs) -> bool:
    return cache.find(_KIND, _key(spec, graphs), _maker()) is not None


def describe_miss(spec: ModelSpec, graphs: Graphs) -> str:
    """How the cached builds of the same model differ from the one wanted."""
    others = []
    for path in sorted(cache.cache_root().glob(f"{_KIND}/{fingerprint(spec.raw)}-*/{MANIFEST}")):
        try:
            found = differences(graphs, Manifest.read(path).graphs)
        except SetupError:
            continue
        found = [change for change in found if change.field == "neuron_engine"] or found
        others.append([change.describe("here", "there") for change in found] or ["other code made it"])
    nearest = sorted(others, key=len)[:_NEAREST_SHOWN]
    listing = "".join(f"; in one cached build {', '.join(changes)}" for changes in nearest)
    return f"not in the compile cache, so they will be compiled{listing}"


def sagemaker_warning(miss: str) -> Finding:
    return warn(
        f"{miss}; compiling takes from minutes to over an hour, and may outlast SageMaker's start-up window",
        "deploy an artifact made by `neuron-shard export`, or raise "
        "ContainerStartupHealthCheckTimeoutInSeconds.",
    )


def needed_neffs(config: ShardConfig) -> list[str]:
    """The names that the library will look for. Finding them out reads the weights, so they are cached."""
    spec = ModelSpec.of(config)

    def build(folder: Path) -> None:
        command = python_module("shard.jobs.name_graphs", config.to_json(), str(folder / _NAMES))
        with phase("Building the graphs to compare them"):
            run_child("graph builder", command)

    key = f"{_key(spec, graphs_for(spec, config))}-{'optimum' if config.optimum_graphs else 'own'}"
    return read_json(cache.entry("names", key, build, maker=_maker()) / _NAMES)["names"]


def compiled_dir(config: ShardConfig, host: Host, workers: int | None, readers: Readers) -> Path:
    """The cache entry with this config's NEFFs, which are compiled if need be.

    They hold no weights, but they and their manifest tell of the model, so `readers` are the checkpoint's.
    """
    spec = ModelSpec.of(config)
    graphs = graphs_for(spec, config)

    def build(folder: Path) -> None:
        logger.info(f"The graphs are {describe_miss(spec, graphs)}")
        _compile(config, folder, _choose_workers(spec, config, host, workers))
        files = {path.name: FileRecord.of(path) for path in sorted(folder.iterdir())}
        if not any(name.endswith(".neff") for name in files):
            raise SetupError("The compiler ended without writing a NEFF", "see its log with LOG_LEVEL=debug.")
        Manifest(config.model_id, None, graphs, files).write(folder / MANIFEST)

    return cache.entry(_KIND, _key(spec, graphs), build, _is_sound, _maker(), readers.is_everyone)


def _is_sound(folder: Path) -> bool:
    try:
        check_files(Source(str(folder), folder), Manifest.read(folder / MANIFEST).files, hash_weights=True)
    except SetupError:
        return False
    return True


def compile_workers(spec: ModelSpec, config: ShardConfig, host: Host) -> int:
    """How many compilers can run side by side."""
    needs = profile_of(config).memory(spec, config)
    if host.memory is None or needs is None:
        return 1
    return max(1, min(host.cpus, (host.memory.available - needs.compiling) // worker_bytes(spec, config)))


def _choose_workers(spec: ModelSpec, config: ShardConfig, host: Host, asked: int | None) -> int:
    room = compile_workers(spec, config, host)
    if asked is not None and asked > room:
        logger.warning(f"--compile-workers is {asked}, and memory and CPUs here seem enough for {room}")
    return asked or room


def _compile(config: ShardConfig, folder: Path, workers: int) -> None:
    command = python_module(_JOB, config.to_json(), str(folder), str(workers))
    try:
        with phase(f"Compiling with {workers} worker(s)"):
            run_child("compiler", command)
    except ChildFailed as error:
        if error.returncode != -signal.SIGKILL:
            raise
        fewer = f"export with fewer than {workers} --compile-workers, or " if workers > 1 else ""
        raise ChildFailed(
            error.cause,
            f"{fewer}run `neuron-shard export` on a host with more memory or swap; it needs no device.",
            error.returncode,
            error.child,
        ) from error
