"""A blocking client for a shard's socket."""

from collections.abc import Iterable
from urllib.parse import quote

import grpc

from shard.types import CachedBatch, Limits, Request, ShardInfo, ShardStats, Step
from shard.wire import codec, extensions
from shard.wire.schema import MESSAGE_SIZE_OPTIONS, METHODS, Message, Schema, Version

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
    def __init__(self, socket_path: str, version: Version = "v3") -> None:
        self.socket_path = socket_path
        self.schema = Schema(version)
        self._channel = grpc.insecure_channel(f"unix:{quote(str(socket_path))}", options=_OPTIONS)
        self._methods = {
            method: self._channel.unary_unary(
                f"/{self.schema.service}/{method}",
                request_serializer=self.schema[f"{method}Request"].SerializeToString,
                response_deserializer=self.schema[f"{method}Response"].FromString,
            )
            for method in METHODS
        }
        self._methods["PrefillWithOptions"] = self._channel.unary_unary(
            f"/{extensions.SERVICE}/Prefill", response_deserializer=self.schema["PrefillResponse"].FromString
        )
        self._methods["Stats"] = self._channel.unary_unary(f"/{extensions.SERVICE}/Stats")

    def __enter__(self) -> "ShardClient":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, message: Message = None, timeout: float | None = None) -> Message:
        """Send a raw message, by default an empty one."""
        message = self.schema[f"{method}Request"]() if message is None else message
        try:
            return self._methods[method](message, timeout=timeout)
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def health(self, timeout: float = _QUERY_TIMEOUT) -> None:
        self.call("Health", timeout=timeout)

    def info(self) -> ShardInfo:
        reply = self.call("Info", timeout=_QUERY_TIMEOUT)
        return ShardInfo(reply.dtype, reply.device_type)

    def stats(self, timeout: float = _QUERY_TIMEOUT) -> ShardStats:
        """It never waits for the device."""
        return extensions.read_stats(self.call("Stats", b"", timeout))

    def limits(self) -> Limits:
        """The shard's shape. A v3 Warmup that states no limits is told them, and changes nothing."""
        if self.schema.version != "v3":
            with ShardClient(self.socket_path) as client:
                return client.limits()
        reply = self.call("Warmup", timeout=_QUERY_TIMEOUT)
        slots = reply.max_supported_total_tokens // reply.max_total_tokens
        return Limits(slots, reply.max_input_tokens, reply.max_total_tokens)

    def prefill(self, batch_id: int, requests: Iterable[Request]) -> Step:
        message = self.schema["PrefillRequest"]()
        message.batch.id, requests = batch_id, list(requests)
        for request in requests:
            codec.write_request(message.batch.requests.add(), request)
        message.batch.size = len(message.batch.requests)
        if options := extensions.write_options(requests):
            if self.schema.version != "v3":
                raise ValueError("options beyond TGI's protocol need a v3 client")
            return self._step("PrefillWithOptions", options + message.SerializeToString())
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

    def _step(self, method: str, message: Message) -> Step:
        try:
            reply, call = self._methods[method].with_call(message, metadata=[(codec.ERRORS_KEY, b"")])
        except grpc.RpcError as error:
            raise self._explain(error) from None
        return codec.read_step(reply, call.trailing_metadata() or ())

    def _explain(self, error: grpc.RpcError) -> ShardError:
        code, cause = error.code(), error.details() or ""
        if code is grpc.StatusCode.UNAVAILABLE:
            cause = f"No shard answers at {self.socket_path} ({cause})"
        return ShardError(code, cause)
