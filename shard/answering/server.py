"""`python -m shard.answering.server CONFIG_JSON`: the shard of this task.

It holds no state, so a signal may end it at any moment.
"""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import grpc
from loguru import logger

from shard.answering import wire
from shard.answering.loading import Encoder, load_encoder
from shard.config import ShardConfig
from shard.engine.device import Device
from shard.jobs.frame import run_job
from shard.log_errors import withhold_stray_messages
from shard.logs import phase
from shard.types import DeviceError
from shard.wire.schema import MESSAGE_SIZE_OPTIONS, Schema
from shard.wire.sockets import ensure_unused

_THREADS = 4  # one waits for the encoder, and the rest answer Health
_POLL_SECONDS = 0.1


def start_server(encoder: Encoder, device: Device, socket_path: str) -> grpc.Server:
    def encode(request: bytes, context: grpc.ServicerContext) -> bytes:
        call = device.submit("the encoder", lambda: encoder.encode(wire.read_windows(request)))
        return wire.write_logits(call.result())

    def health(request: bytes, context: grpc.ServicerContext) -> bytes:
        device.check()
        return b""

    handlers = [
        grpc.method_handlers_generic_handler(service, {name: grpc.unary_unary_rpc_method_handler(method)})
        for service, name, method in (
            (wire.SERVICE, wire.METHOD, encode),
            (Schema("v3").service, "Health", health),
        )
    ]
    server = grpc.server(ThreadPoolExecutor(_THREADS, "grpc"), handlers, options=MESSAGE_SIZE_OPTIONS)
    ensure_unused(socket_path)
    server.add_insecure_port(f"unix:{quote(socket_path)}")
    server.start()
    return server


def serve(config_json: str) -> None:
    config = ShardConfig.from_json(config_json)
    with phase("Loading the encoder"):
        encoder = load_encoder(config)
    gc.freeze()
    os.umask(0o177)  # for the socket, which only this user may reach
    device = Device(config.device_timeout)
    withhold_stray_messages()
    server = start_server(encoder, device, config.socket_path)
    logger.info(f"The encoder is ready on {config.socket_path}")
    try:
        while True:
            device.check()
            time.sleep(_POLL_SECONDS)
    except DeviceError as error:
        logger.error("{}", error)
        server.stop(1).wait(2)
        os._exit(1)  # an orderly exit would wait for a call that is stuck


if __name__ == "__main__":
    run_job(serve)
