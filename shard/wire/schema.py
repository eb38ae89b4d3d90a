"""Message classes for generate.v2 and generate.v3, from one descriptor set in a private pool."""

from importlib.resources import files
from typing import Any, Literal

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Version = Literal["v2", "v3"]
Message = Any  # the classes are made at run time

VERSIONS: tuple[Version, ...] = ("v2", "v3")
METHODS = ("Info", "ServiceDiscovery", "ClearCache", "FilterBatch", "Warmup", "Prefill", "Decode", "Health")

# A large batch must not fail because of its size, since that would fail every request in it.
MESSAGE_SIZE_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    files("shard.wire").joinpath("generate.binpb").read_bytes()
).file:
    POOL.AddSerializedFile(_file.SerializeToString())

_factory: Any = message_factory  # protobuf 3 and 4.22+ have different entry points
_class_for = getattr(_factory, "GetMessageClass", None) or _factory.MessageFactory(POOL).GetPrototype


class Schema:
    """`Schema("v3")["Batch"]` is that version's Batch class."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.service = f"generate.{version}.TextGenerationService"
        descriptors = POOL.FindFileByName(f"generate_{version}.proto").message_types_by_name
        self._classes = {name: _class_for(descriptor) for name, descriptor in descriptors.items()}

    def __getitem__(self, name: str) -> Message:
        return self._classes[name]
