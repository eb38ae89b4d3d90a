"""Message classes for the files in proto/, from one descriptor set in a private pool."""

from importlib.resources import files
from typing import Any, Literal

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Version = Literal["v2", "v3"]
Message = Any  # the classes are made at run time

VERSIONS: tuple[Version, ...] = ("v2", "v3")

# A large batch must not fail because of its size, since that would fail every request in it.
MESSAGE_SIZE_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    files("shard.wire").joinpath("generate.binpb").read_bytes()
).file:
    POOL.AddSerializedFile(_file.SerializeToString())

_factory: Any = message_factory  # protobuf 3 and 4.22+ have different entry points
_class_for = getattr(_factory, "GetMessageClass", None) or _factory.MessageFactory(POOL).GetPrototype

HloModule: Message = _class_for(POOL.FindMessageTypeByName("hlo.Module"))


class Schema:
    """`Schema("v3")["Batch"]` is that version's Batch class. The version None is our own service."""

    def __init__(self, version: Version | None) -> None:
        self.version = version
        file = POOL.FindFileByName(f"generate_{version}.proto" if version else "extensions.proto")
        (service,) = file.services_by_name.values()
        self.service = service.full_name
        # By method: the classes of its request and its reply.
        self.methods = {
            each.name: (_class_for(each.input_type), _class_for(each.output_type)) for each in service.methods
        }
        self._classes = {name: _class_for(each) for name, each in file.message_types_by_name.items()}

    def __getitem__(self, name: str) -> Message:
        return self._classes[name]
