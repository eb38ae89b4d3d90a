"""A blocking client for a shard's socket."""

import time
from collections.abc import Iterable, Sequence
from urllib.parse import quote

import grpc
import numpy as np
from numpy.typing import NDArray

from shard.types import AdapterFiles, CachedBatch, Limits, Request, ShardInfo, ShardStats, Step
from shard.wire import codec, extensions
from shard.wire.schema import MESSAGE_SIZE_OPTIONS, Message, Schema, Version

_QUERY_TIMEOUT = 10.0  # seconds, for the calls that never wait for the device
_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.max_metadata_size", 1 << 22),
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),  # a replica that was down for minutes is used again at once
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits an old one's reconnection delay
]


class ShardError(Exception):
    """A call failed. The message is the shard's own wherever the shard answered."""

    def __init__(self, code: grpc.StatusCode, cause: str) -> None:
        super().__init__(cause)
        self.code = code


class ShardClient:
    """It calls our own service. With a `version`, it speaks only as a router of that version does."""

    def __init__(self, socket_path: str, version: Version | None = None) -> None:
        self.socket_path = socket_path
        self.schema, self._own = Schema(version or "v3"), Schema(None)
        self._steps = self.schema if version else self._own
        self._channel = grpc.insecure_channel(f"unix:{quote(str(socket_path))}", options=_OPTIONS)
        self._methods = {
            (schema, name): self._channel.unary_unary(
                f"/{schema.service}/{name}", request.SerializeToString, reply.FromString
            )
            for schema in (self.schema, self._own)
            for name, (request, reply) in schema.methods.items()
        }

    def __enter__(self) -> "ShardClient":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, message: Message = None, timeout: float | None = None) -> Message:
        """Send a raw message of TGI's, by default an empty one."""
        return self._call(self.schema, method, message, timeout)

    def health(self, timeout: float = _QUERY_TIMEOUT) -> None:
        self.call("Health", timeout=timeout)

    def info(self) -> ShardInfo:
        reply = self.call("Info", timeout=_QUERY_TIMEOUT)
        return ShardInfo(reply.dtype, reply.device_type)

    def stats(self, timeout: float = _QUERY_TIMEOUT) -> ShardStats:
        """It never waits for the device."""
        return extensions.read_stats(self._call(self._own, "Stats", None, timeout))

    def limits(self) -> Limits:
        """The shard's shape. A v3 Warmup that states no limits is told them, and changes nothing."""
        if self.schema.version != "v3":
            with ShardClient(self.socket_path) as client:
                return client.limits()
        reply = self.call("Warmup", timeout=_QUERY_TIMEOUT)
        slots = reply.max_supported_total_tokens // reply.max_total_tokens
        return Limits(slots, reply.max_input_tokens, reply.max_total_tokens)

    def prefill(self, batch_id: int, requests: Iterable[Request]) -> Step:
        message = self._steps["PrefillRequest"]()
        message.batch.id = batch_id
        for request in requests:
            codec.write_request(message.batch.requests.add(), request)
            options = extensions.options_of(request)
            if self._steps is self._own:
                message.options.add(**options)
            elif options:
                raise ValueError(
                    f"TGI's protocol cannot carry {', '.join(options)}: give the client no version"
                )
        message.batch.size = len(message.batch.requests)
        return self._step("Prefill", message)

    def decode(self, batches: Iterable[CachedBatch]) -> Step:
        message = self.schema["DecodeRequest"]()
        for batch in batches:
            codec.write_batch(message.batches.add(), batch)
        return self._step("Decode", message)

    def filter(self, batch_id: int, request_ids: Iterable[int]) -> CachedBatch:
        message = self.schema["FilterBatchRequest"](batch_id=batch_id, request_ids=list(request_ids))
        return codec.read_batch(self.call("FilterBatch", message).batch)

    def clear(self, batch_id: int | None) -> None:
        """Drop one batch, or with None every batch, other clients' included."""
        self.call("ClearCache", self.schema["ClearCacheRequest"](id=batch_id))

    def encode(self, windows: Sequence[NDArray[np.int32]]) -> list[NDArray[np.float32]]:
        """For each window, as `shard.backends.base.Encoder` takes and answers it."""
        extensions.write_windows(message := self._own["EncodeRequest"](), windows)
        scores = self._call(self._own, "Encode", message).scores
        return [np.array(each.values, np.float32).reshape(each.rows, -1) for each in scores]

    def hold_adapters(self, adapters: Iterable[AdapterFiles]) -> None:
        """The shard drops all others. After a failure it may have made a part of the change."""
        listed = [each._asdict() for each in adapters]
        # All of a host's processes share this clock, so the order outlasts a client.
        message = self._own["HoldAdaptersRequest"](adapters=listed, order=time.monotonic_ns())
        self._call(self._own, "HoldAdapters", message)

    def _step(self, method: str, message: Message) -> Step:
        reader = extensions if self._steps is self._own else codec
        return reader.read_step(self._call(self._steps, method, message))

    def _call(self, schema: Schema, method: str, message: Message, timeout: float | None = None) -> Message:
        try:
            return self._methods[schema, method](
                schema.methods[method][0]() if message is None else message, timeout=timeout
            )
        except grpc.RpcError as error:
            code, cause = error.code(), error.details() or ""
            if code is grpc.StatusCode.UNAVAILABLE:
                cause = f"No shard answers at {self.socket_path} ({cause})"
            raise ShardError(code, cause) from None
