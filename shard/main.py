"""The life of a shard process: load, check, serve, and stop on a signal or a device fault."""

import gc
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from loguru import logger

from shard.backends.base import Backend, Encoder, ForwardBackend
from shard.backends.load import import_torch, load_backend, load_encoder
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.engine.admission import Admission
from shard.engine.device import Device
from shard.engine.encoding import Encoding
from shard.engine.engine import Engine
from shard.engine.scheduler import Features
from shard.engine.selfcheck import check_slots
from shard.replicas import held_files
from shard.replicas.identity import Identity
from shard.replicas.lockstep import Lockstep
from shard.server import start_server
from shard.system.log_errors import withhold_stray_messages
from shard.system.logs import configure_logging, finish_log, phase
from shard.system.sockets import ensure_unused
from shard.tasks import TASKS
from shard.text import Vocabulary
from shard.types import DeviceError, SetupError

Loader = Callable[[ShardConfig], Backend | ForwardBackend]

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0
# The device thread must get the interpreter promptly, or the device idles while a reply is built.
_SWITCH_SECONDS = 2e-4


def main(config: ShardConfig, load: Loader = load_backend) -> NoReturn:
    configure_logging(os.environ.get("LOG_LEVEL", "INFO"), "tgi")
    status = run(config, load)
    finish_log()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # an orderly exit could hang or abort on a device thread that is still in a call


def run(config: ShardConfig, load: Loader = load_backend) -> int:
    """Serve until a signal (status 0) or a fault. Call it from the main thread."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    device = Device(config.device_timeout)
    # Loading belongs to the device thread too, which leaves this one free to notice a signal.
    loading = device.submit("loading", lambda: _load(config, device, load), passes=math.inf)
    while not loading.done:
        if signals:
            return 0
        time.sleep(_POLL_SECONDS / 5)
    try:
        if isinstance(loading.error, SetupError):
            raise loading.error
        _serve(*loading.result(), config, lambda: bool(signals))
    except (SetupError, DeviceError) as error:
        if isinstance(error, DeviceError) and error.__cause__:
            logger.opt(exception=error.__cause__).warning("The back end raised an exception")
        logger.error("{}", error)
        return held_files.OVERWRITTEN_STATUS if isinstance(error, held_files.OverwrittenError) else 1
    return 0


def _load(config: ShardConfig, device: Device, load: Loader) -> tuple[Engine | Encoding, Lockstep | None]:
    if not (identity := Identity.from_environment()):  # a replica's old socket keeps its place until it binds
        ensure_unused(config.socket_path)  # before minutes of loading, and again when binding
    # A front uses a replica as soon as its socket is bound, so only the replica itself can check in time.
    with held_files.verified(held_files.from_environment()):
        if not TASKS[config.task].generates:
            check_answers = _answer_check(config)
            with phase("Loading the encoder"):
                encoder = load_encoder(config)
                encoding = Encoding(encoder, ModelSpec.of(config).outline.embedding, device)
                encoding.check()
                check_answers(encoder)
            return encoding, None
        engine = _load_engine(config, device, load)
    return engine, Lockstep(engine, identity) if identity else None


def _load_engine(config: ShardConfig, device: Device, load: Loader) -> Engine:
    vocabulary = Vocabulary.load(config.model_dir)
    check_answers = _answer_check(config)
    with phase("Loading the model"):
        backend = load(config)
    with phase("Warming up and checking every slot"):
        backend.warmup()
        check_answers(backend)
        check_slots(backend, vocabulary)
    admission = Admission(config, backend.capabilities, vocabulary)
    return Engine(
        backend, device, admission, config.lookahead, Features.granted(config, backend.capabilities)
    )


def _answer_check(config: ShardConfig) -> Callable[[Backend | ForwardBackend | Encoder], object]:
    """Made before loading, since the answers may have to be computed, and the host should not hold both."""
    if config.backend != "neuron" or not config.check_answers:
        return lambda backend: None
    import_torch()
    from shard.verify.answers import find_answers
    from shard.verify.start_up import check_answers

    return partial(check_answers, config, arrays=find_answers(config))


def _serve(
    engine: Engine | Encoding, lockstep: Lockstep | None, config: ShardConfig, should_stop: Callable[[], bool]
) -> None:
    gc.freeze()  # a full collection of torch's objects would stall a step for tens of milliseconds
    sys.setswitchinterval(_SWITCH_SECONDS)
    withhold_stray_messages()
    server = start_server(engine, config, lockstep)
    shape = "{} windows of {} tokens"
    if isinstance(engine, Engine):
        shape = "{} slots, prompts to {} tokens, {} in all"
        if pool := engine.capabilities.pool:
            shape += f"; a pool of {pool.tokens} tokens in blocks of {pool.block_size}"
        engine.prepare_for_grammars()  # while the HTTP side starts
    logger.info(
        "The shard is ready on {}: {}; {} on {}",
        config.socket_path,
        shape.format(*engine.limits),
        engine.capabilities.dtype,
        engine.capabilities.device,
    )
    try:
        while not should_stop():
            # A call that hangs while holding the interpreter stops this loop too. The alarm then kills us.
            signal.alarm(math.ceil(min(config.device_timeout, 1e6) + _GRACE_SECONDS))
            engine.device.check()
            time.sleep(_POLL_SECONDS)
    finally:
        signal.alarm(0)
        server.stop(_GRACE_SECONDS).wait(_GRACE_SECONDS + 1)
