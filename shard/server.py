"""One servicer for generate.v2 and generate.v3, on one Unix socket."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import grpc
from grpc_reflection.v1alpha import reflection
from loguru import logger

from shard.config import ShardConfig
from shard.engine.engine import Engine
from shard.lockstep import Lockstep
from shard.request_faults import loggable, without_message
from shard.types import (
    CapacityError,
    DeviceError,
    LimitError,
    LogitsError,
    RequestError,
    SetupError,
    Step,
    UnknownBatchError,
)
from shard.wire import codec, extensions
from shard.wire.schema import MESSAGE_SIZE_OPTIONS, POOL, VERSIONS, Message, Schema
from shard.wire.sockets import ensure_unused

HEALTH_PROBE_ID = 2**64 - 1

# TGI's launcher picks a prefill budget of up to this, and its router wants all the blocks to hold as much.
_SMALLEST_BLOCK = 4096
_THREADS = 32  # so that calls waiting for the engine leave some for Health
_MAX_CALLS = 1024  # running or queued
# A call's bytes. Each request may hold the longest prompt twice, as TGI's v3 router sends it, and a grammar.
_BYTES_A_SLOT, _SPARE_BYTES = 8 << 20, 64 << 20
_STATUS = {
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    LogitsError: grpc.StatusCode.INTERNAL,
    CapacityError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnknownBatchError: grpc.StatusCode.NOT_FOUND,
    DeviceError: grpc.StatusCode.INTERNAL,
}

# A method fills in its reply. Prefill and Decode return their Step instead.
Method = Callable[[Message, Message, grpc.ServicerContext], Step | None]


class Servicer:
    def __init__(
        self, engine: Engine, config: ShardConfig, schema: Schema, lockstep: Lockstep | None = None
    ) -> None:
        self._engine = engine
        self._lockstep = lockstep
        self._limits = engine.limits
        self._sockets = lockstep.identity.sockets if lockstep else (config.socket_path,)
        self._schema = schema
        self._is_v3 = schema.version == "v3"
        self._slots_as_blocks = config.slots_as_blocks and self._is_v3
        self._block_size = max(self._limits.max_total_tokens, _SMALLEST_BLOCK)
        self._states_special_tokens = self._is_v3
        self._has_adapters = bool(config.lora_adapters)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Method] = {
            "Info": self._info,
            "ServiceDiscovery": self._service_discovery,
            "Health": self._health,
            "Warmup": self._warmup,
            "Prefill": self._prefill,
            "Decode": self._decode,
            "FilterBatch": self._filter_batch,
            "ClearCache": self._clear_cache,
        }
        handlers = {name: self._bind(name, method) for name, method in methods.items()}
        return grpc.method_handlers_generic_handler(self._schema.service, handlers)

    def extensions_handler(self) -> grpc.GenericRpcHandler:
        def stats(request: bytes, context: grpc.ServicerContext) -> bytes:
            return extensions.write_stats(self._engine.stats())

        handlers = {
            "Prefill": self._bind("Prefill", self._prefill_with_options, parse=bytes),
            "Stats": grpc.unary_unary_rpc_method_handler(stats),
        }
        return grpc.method_handlers_generic_handler(extensions.SERVICE, handlers)

    def _bind(self, name: str, method: Method, parse: Callable | None = None) -> grpc.RpcMethodHandler:
        reply_class = self._schema[f"{name}Response"]

        def handle(request: Message, context: grpc.ServicerContext) -> Message:
            reply = reply_class()
            try:
                step = method(request, reply, context)
            except (RequestError, CapacityError, UnknownBatchError, DeviceError) as error:
                logger.warning("{} failed: {}", name, loggable(error))
                status = next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
                context.abort(status, str(error))
            except Exception as error:
                logger.error("{} failed with {}", name, without_message(error))
                context.abort(grpc.StatusCode.INTERNAL, f"{name} failed: {error!r:.500}")
            if step is not None:
                codec.write_step(reply, step)
                trailers = codec.trailers(step)
                if trailers and _hears_errors(context):
                    context.set_trailing_metadata(trailers)
            return reply

        parse = parse or self._schema[f"{name}Request"].FromString
        return grpc.unary_unary_rpc_method_handler(handle, parse, reply_class.SerializeToString)

    def _info(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        reply.dtype = self._engine.capabilities.dtype
        reply.device_type = self._engine.capabilities.device
        # Either way the router charges each request a whole slot.
        reply.requires_padding = not self._slots_as_blocks
        if self._is_v3:
            reply.block_size = self._block_size if self._slots_as_blocks else 1
            reply.attention_impl = "slots"

    def _service_discovery(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        reply.urls.extend(f"unix://{os.path.abspath(path)}" for path in self._sockets)

    def _health(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        self._engine.device.check()

    def _warmup(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        """Only agree on limits. The back end is warm already, and the batch need not even fit."""
        if self._has_adapters and not self._is_v3:
            raise LimitError(
                "Adapters are loaded, and protocol v2 cannot choose one, so the base model would answer "
                "every request. Use TGI's v3 router, or `neuron-shard serve --router builtin`"
            )
        slots, max_input, max_total = self._limits
        asked_input = request.max_input_tokens if self._is_v3 else request.max_input_length
        total = request.max_total_tokens or max_total
        inputs = asked_input or min(max_input, total - 1, request.max_prefill_tokens or max_input)
        for flag, asked, limit in (("input", inputs, max_input), ("total", total, max_total)):
            if asked > limit:
                raise LimitError(
                    f"The router's --max-{flag}-tokens is {asked}, but the shard was built for {limit}. "
                    "Give both the same value"
                )
        samples = request.batch.requests
        if self._lockstep and samples:  # a router always sends some, and it fills all the replicas
            slots = self._lockstep.slots
        if len(samples) > slots and not self._slots_as_blocks:
            logger.warning("The router may overfill the slots: start it with --max-batch-size {}", slots)
        if self._is_v3:
            reply.max_input_tokens, reply.max_total_tokens = inputs, total
            if samples:  # routers before 2.3 do not know the field, which then reads as false
                self._states_special_tokens = samples[0].add_special_tokens
        reply.max_supported_total_tokens = slots * max_total
        if self._slots_as_blocks and samples:
            reply.max_supported_total_tokens = (slots + 1) * self._block_size  # block 0 is never handed out

    def _prefill_with_options(self, request: bytes, reply: Message, context: grpc.ServicerContext) -> Step:
        options, _, message = request.partition(b"\n")
        return self._prefill(self._schema["PrefillRequest"].FromString(message), reply, context, options)

    def _prefill(
        self, request: Message, reply: Message, context: grpc.ServicerContext, options: bytes | None = None
    ) -> Step:
        batch = request.batch
        if batch.id == HEALTH_PROBE_ID:  # it bypasses the router's queue, so it may find no slot free
            self._engine.device.check()
            return Step([], None)
        stated = self._states_special_tokens
        requests = [codec.read_request(entry, states_special_tokens=stated) for entry in batch.requests]
        if options is not None:
            requests = extensions.with_options(requests, options)
        # Our own clients, which hear errors, choose a replica themselves. A router calls them all.
        if self._lockstep and not _hears_errors(context):
            return self._lockstep.prefill(batch.id, requests)
        step = self._engine.prefill(batch.id, requests, _hears_errors(context))
        if not context.is_active():  # the caller has gone, and will never learn of this batch
            self._engine.clear(batch.id)
        return step

    def _decode(self, request: Message, reply: Message, context: grpc.ServicerContext) -> Step:
        batches = [codec.read_batch(batch) for batch in request.batches]
        return self._holder(batches[0].id if batches else None).decode(batches)

    def _filter_batch(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        holder = self._holder(request.batch_id)
        codec.write_batch(reply.batch, holder.filter(request.batch_id, request.request_ids))

    def _clear_cache(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        batch_id = request.id if request.HasField("id") else None
        self._holder(batch_id).clear(batch_id)

    def _holder(self, batch_id: int | None) -> Engine | Lockstep:
        """Who keeps the books of this batch or, for None, of all batches."""
        if self._lockstep and (batch_id is None or self._lockstep.holds(batch_id)):
            return self._lockstep
        return self._engine


def _hears_errors(context: grpc.ServicerContext) -> bool:
    return codec.ERRORS_KEY in dict(context.invocation_metadata())


def start_server(engine: Engine, config: ShardConfig, lockstep: Lockstep | None = None) -> grpc.Server:
    """Bind the socket. Launchers take its existence to mean that the model is ready."""
    schemas = [Schema(version) for version in VERSIONS]
    servicers = {schema.version: Servicer(engine, config, schema, lockstep) for schema in schemas}
    handlers = [
        *(servicer.handler() for servicer in servicers.values()),
        servicers["v3"].extensions_handler(),
    ]
    slots = lockstep.slots if lockstep else engine.limits.slots
    largest_call = min(_SPARE_BYTES + _BYTES_A_SLOT * slots, 2**31 - 1)
    options = list((dict(MESSAGE_SIZE_OPTIONS) | {"grpc.max_receive_message_length": largest_call}).items())
    server = grpc.server(
        ThreadPoolExecutor(_THREADS, "grpc"), handlers, options=options, maximum_concurrent_rpcs=_MAX_CALLS
    )
    reflection.enable_server_reflection([schema.service for schema in schemas], server, pool=POOL)
    ensure_unused(config.socket_path)
    umask = os.umask(0o177)  # a chmod afterwards would leave a moment in which anyone could connect
    try:
        server.add_insecure_port(f"unix:{quote(config.socket_path)}")
    except RuntimeError as error:
        raise SetupError(f"Cannot bind {config.socket_path}", "choose another --shard-uds-path.") from error
    finally:
        os.umask(umask)
    server.start()
    return server
