"""The services of generate.v2 and generate.v3, and our own, on one Unix socket."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import grpc
from grpc_reflection.v1alpha import reflection
from loguru import logger

from shard.config import ShardConfig
from shard.engine.adapter_changes import AdapterChanges
from shard.engine.encoding import Encoding
from shard.engine.engine import Engine
from shard.replicas.lockstep import Lockstep
from shard.system.log_errors import loggable, without_message
from shard.system.sockets import ensure_unused
from shard.types import (
    CapacityError,
    DeviceError,
    LimitError,
    LogitsError,
    Request,
    RequestError,
    SetupError,
    Step,
    UnknownBatchError,
)
from shard.wire import codec, extensions
from shard.wire.schema import MESSAGE_SIZE_OPTIONS, POOL, VERSIONS, Message, Schema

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

Method = Callable[[Message, Message, grpc.ServicerContext], None]  # it fills in the reply


def _bind(name: str, method: Method, request_class: Message, reply_class: Message) -> grpc.RpcMethodHandler:
    def handle(request: Message, context: grpc.ServicerContext) -> Message:
        try:
            method(request, reply := reply_class(), context)
        except (RequestError, CapacityError, UnknownBatchError, DeviceError) as error:
            logger.warning("{} failed: {}", name, loggable(error))
            status = next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
            context.abort(status, str(error))
        except Exception as error:
            logger.error("{} failed with {}", name, without_message(error))
            context.abort(grpc.StatusCode.INTERNAL, f"{name} failed: {error!r:.500}")
        return reply

    return grpc.unary_unary_rpc_method_handler(
        handle, request_class.FromString, reply_class.SerializeToString
    )


class _Servicer:
    def __init__(self, engine: Engine | Encoding, config: ShardConfig, schema: Schema) -> None:
        self._engine, self._config, self._schema = engine, config, schema

    def _handler(self, **methods: Method) -> grpc.GenericRpcHandler:
        handlers = {name: _bind(name, methods[name], *each) for name, each in self._schema.methods.items()}
        return grpc.method_handlers_generic_handler(self._schema.service, handlers)

    @property
    def _generator(self) -> Engine:
        if isinstance(self._engine, Encoding):
            raise LimitError(f"This shard's task is {self._config.task}, and it generates no text")
        return self._engine

    def _start(self, batch_id: int, requests: list[Request], context: grpc.ServicerContext) -> Step:
        hears_refusals = self._schema.version is None  # only our own replies can tell of one request's error
        step = self._generator.prefill(batch_id, requests, hears_refusals)
        if not context.is_active():  # the caller has gone, and will never learn of this batch
            self._generator.clear(batch_id)
        return step


class _OwnServicer(_Servicer):
    """Our clients choose a replica themselves, so it is never in lockstep."""

    def __init__(self, engine: Engine | Encoding, config: ShardConfig, schema: Schema) -> None:
        super().__init__(engine, config, schema)
        self._changes = AdapterChanges(engine) if config.adapter_root and isinstance(engine, Engine) else None

    def handler(self) -> grpc.GenericRpcHandler:
        return self._handler(
            Prefill=self._prefill,
            Decode=self._decode,
            Encode=self._encode,
            HoldAdapters=self._hold_adapters,
            Stats=self._stats,
        )

    def _prefill(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        extensions.write_step(
            reply, self._start(request.batch.id, extensions.read_requests(request), context)
        )

    def _decode(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        extensions.write_step(reply, self._generator.decode(list(map(codec.read_batch, request.batches))))

    def _encode(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        if not isinstance(self._engine, Encoding):
            raise LimitError("This shard generates text, and has no encoder")
        for scores in self._engine.encode(extensions.read_windows(request)):
            reply.scores.add(values=scores.ravel().tolist(), rows=len(scores))

    def _hold_adapters(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        if self._changes is None:
            raise LimitError("This shard keeps the adapters that it started with: it has no --adapter-root")
        self._changes.hold(extensions.read_adapters(request), request.order)

    def _stats(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        reply.MergeFrom(type(reply)(**self._engine.stats()._asdict()))


class _TgiServicer(_Servicer):
    def __init__(
        self, engine: Engine | Encoding, config: ShardConfig, schema: Schema, lockstep: Lockstep | None
    ) -> None:
        super().__init__(engine, config, schema)
        self._lockstep = lockstep
        self._sockets = lockstep.identity.sockets if lockstep else (config.socket_path,)
        self._is_v3 = schema.version == "v3"
        self._slots_as_blocks = config.slots_as_blocks and self._is_v3
        self._block_size = max(engine.limits.max_total_tokens, _SMALLEST_BLOCK)
        self._states_special_tokens = self._is_v3

    def handler(self) -> grpc.GenericRpcHandler:
        return self._handler(
            Info=self._info,
            ServiceDiscovery=self._service_discovery,
            Health=self._health,
            Warmup=self._warmup,
            Prefill=self._prefill,
            Decode=self._decode,
            FilterBatch=self._filter_batch,
            ClearCache=self._clear_cache,
        )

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
        if self._config.lora_adapters and not self._is_v3:
            raise LimitError(
                "Adapters are loaded, and protocol v2 cannot choose one, so the base model would answer "
                "every request. Use TGI's v3 router, or `neuron-shard serve --router builtin`"
            )
        slots, max_input, max_total = self._engine.limits
        asked_input = request.max_input_tokens if self._is_v3 else request.max_input_length
        total = request.max_total_tokens or max_total
        longest = total if isinstance(self._engine, Encoding) else total - 1
        inputs = asked_input or min(max_input, longest, request.max_prefill_tokens or max_input)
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

    def _prefill(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        batch, stated = request.batch, self._states_special_tokens
        if batch.id == HEALTH_PROBE_ID:  # it bypasses the router's queue, so it may find no slot free
            self._engine.device.check()
            return
        requests = [codec.read_request(entry, states_special_tokens=stated) for entry in batch.requests]
        if self._lockstep:
            codec.write_step(reply, self._lockstep.prefill(batch.id, requests))
        else:
            codec.write_step(reply, self._start(batch.id, requests, context))

    def _decode(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        batches = list(map(codec.read_batch, request.batches))
        codec.write_step(reply, self._holder(batches[0].id if batches else None).decode(batches))

    def _filter_batch(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        holder = self._holder(request.batch_id)
        codec.write_batch(reply.batch, holder.filter(request.batch_id, request.request_ids))

    def _clear_cache(self, request: Message, reply: Message, context: grpc.ServicerContext) -> None:
        batch_id = request.id if request.HasField("id") else None
        if isinstance(self._engine, Engine):  # an encoder holds nothing
            self._holder(batch_id).clear(batch_id)

    def _holder(self, batch_id: int | None) -> Engine | Lockstep:
        """Who keeps the books of this batch or, for None, of all batches."""
        if self._lockstep and (batch_id is None or batch_id in self._lockstep.batches):
            return self._lockstep
        return self._generator


def start_server(
    engine: Engine | Encoding, config: ShardConfig, lockstep: Lockstep | None = None
) -> grpc.Server:
    """Bind the socket. Launchers take its existence to mean that the model is ready."""
    schemas, own = [Schema(version) for version in VERSIONS], Schema(None)
    handlers = [_TgiServicer(engine, config, schema, lockstep).handler() for schema in schemas]
    handlers.append(_OwnServicer(engine, config, own).handler())
    slots = lockstep.slots if lockstep else engine.limits.slots
    largest_call = min(_SPARE_BYTES + _BYTES_A_SLOT * slots, 2**31 - 1)
    options = list((dict(MESSAGE_SIZE_OPTIONS) | {"grpc.max_receive_message_length": largest_call}).items())
    server = grpc.server(
        ThreadPoolExecutor(_THREADS, "grpc"), handlers, options=options, maximum_concurrent_rpcs=_MAX_CALLS
    )
    reflection.enable_server_reflection([schema.service for schema in (*schemas, own)], server, pool=POOL)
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
