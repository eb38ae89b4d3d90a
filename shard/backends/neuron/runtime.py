"""Prepares this process for the Neuron SDK, which takes its settings from the environment. No torch."""

import errno
import math
import os
import shutil
import socket
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from loguru import logger

from shard.config import ShardConfig

SDK_CACHE = "NEURON_COMPILE_CACHE_URL"
COMPILER_FLAGS = "NEURON_CC_FLAGS"
MEETING_POINT = "NEURON_RT_ROOT_COMM_ID"
EXEC_TIMEOUT = "NEURON_RT_EXEC_TIMEOUT"
_RING_CACHE = "NEURON_RT_IO_RING_CACHE_SIZE"

_port_claims: list[socket.socket] = []


def put_sdk_on_path() -> None:
    """The SDK runs its own programs by name, even on import, and our environment may not be activated."""
    scripts = sysconfig.get_path("scripts")
    # Ahead of any other SDK's compiler, since the manifest records the version of this one.
    if shutil.which("neuronx-cc", path=scripts) not in (None, shutil.which("neuronx-cc")):
        os.environ["PATH"] = os.pathsep.join([scripts, os.environ.get("PATH") or os.defpath])


def choose_meeting_point(config: ShardConfig) -> None:
    """Where this process's cores find each other for collectives. Call it before importing the SDK.

    libnrt has no default, and torch-xla's is one fixed port, at which two shards on a host would meet.
    """
    if not os.environ.get(MEETING_POINT, "").strip():
        os.environ.pop(MEETING_POINT, None)
    if config.num_cores > 1 and not config.emulate and MEETING_POINT not in os.environ:
        os.environ[MEETING_POINT] = f"localhost:{_claim_port()}"


def _claim_port() -> int:
    """The runtime binds it minutes later, so a name that ends with this process keeps other shards off."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port: int = unused.getsockname()[1]
        _port_claims.append(claim := socket.socket(socket.AF_UNIX))
        try:
            claim.bind(f"\0neuron-shard-port-{port}")
            return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


@contextmanager
def runtime_environment(config: ShardConfig) -> Iterator[None]:
    """The variables that the runtime reads as it starts. Start it, and load the graphs, within this block."""
    with _setting({**_cores_to_claim(config.num_cores), **_execution_timeout(config.device_timeout)}):
        yield


def keeping_rings() -> AbstractContextManager[None]:
    """For a load. With a cache of one set of buffers, the runtime does not describe them for every run."""
    return _setting({_RING_CACHE: os.environ.get(_RING_CACHE, "1")})


@contextmanager
def _setting(ours: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in ours if name in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            os.environ.pop(name, None)
        os.environ.update(before)


def compile_scratch() -> "tempfile.TemporaryDirectory[str]":
    """Under TMPDIR or /tmp. Python would also obey TEMP, which TGI's image sets to a folder of its own."""
    return tempfile.TemporaryDirectory(
        prefix="neuron-shard-compile-",
        dir=os.path.abspath(os.environ.get("TMPDIR") or "/tmp"),
        ignore_cleanup_errors=True,
    )


def compile_within(scratch: str) -> None:
    """Keep whatever this process compiles from now on in `scratch`.

    neuronx-cc writes to its working folder, and the SDK's shared cache keeps failures and stale locks.
    """
    cache = os.environ.get(SDK_CACHE) or os.path.join(scratch, "cache")
    os.environ[SDK_CACHE] = cache if "://" in cache else os.path.abspath(cache)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    os.chdir(tempfile.mkdtemp())


def _cores_to_claim(cores: int) -> dict[str, str]:
    """By default, which is spelt 0, the runtime takes every core and no second replica can start."""
    count = os.environ.get("NEURON_RT_NUM_CORES", "").strip()
    if count not in ("", "0") or os.environ.get("NEURON_RT_VISIBLE_CORES"):
        return {}
    return {"NEURON_RT_NUM_CORES": str(cores)}


def _execution_timeout(seconds: float) -> dict[str, str]:
    """The runtime's own limit on a call may be as low as 30 s, and would fire before --device-timeout."""
    ours, theirs = str(math.ceil(seconds)), os.environ.get(EXEC_TIMEOUT, "").strip()
    if not theirs:
        return {EXEC_TIMEOUT: ours}
    if theirs != ours:
        logger.warning(
            f"{EXEC_TIMEOUT} is {theirs!r} and --device-timeout is {seconds:g}, so the shorter of the two "
            f"ends a call. Unset {EXEC_TIMEOUT} to have --device-timeout set both."
        )
    return {}
