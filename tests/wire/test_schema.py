import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from shard.wire.schema import VERSIONS, Schema
from tests.support.peers import peer

ROOT = Path(__file__).parents[2]


def shipped():
    return FileDescriptorSet.FromString((ROOT / "shard/wire/generate.binpb").read_bytes())


def on_the_wire(file):
    """All that a peer depends on: not the order of declarations, nor the file's name."""
    fields = {
        (
            message.name,
            field.name,
            field.number,
            field.type,
            field.type_name,
            field.label,
            field.proto3_optional,
        )
        for message in file.message_type
        for field in message.field
    }
    values = {(enum.name, value.name, value.number) for enum in file.enum_type for value in enum.value}
    methods = {(s.name, m.name, m.input_type, m.output_type) for s in file.service for m in s.method}
    return file.package, fields, values, methods


def test_the_shipped_descriptors_match_the_proto_files(tmp_path):
    pytest.importorskip("grpc_tools", reason="needs protoc, from the dev extra")
    subprocess.run([sys.executable, ROOT / "proto/build.py", tmp_path / "fresh"], check=True)
    assert FileDescriptorSet.FromString((tmp_path / "fresh").read_bytes()) == shipped(), "run proto/build.py"


@pytest.mark.parametrize(("version", "theirs"), [("v2", "generate.proto"), ("v3", "v3/generate.proto")])
def test_the_protocol_equals_tgis_own(tmp_path, version, theirs):
    protoc = pytest.importorskip("grpc_tools.protoc", reason="needs protoc, from the dev extra")
    folder = peer("src/tgi/proto")
    assert protoc.main(["protoc", f"-I{folder}", f"--descriptor_set_out={tmp_path}/theirs", theirs]) == 0
    file = FileDescriptorSet.FromString((tmp_path / "theirs").read_bytes()).file[0]
    (ours,) = (each for each in shipped().file if each.name == f"generate_{version}.proto")
    assert on_the_wire(ours) == on_the_wire(file)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_client_knows_every_method(version):
    calls = "Info ServiceDiscovery Health Warmup Prefill Decode FilterBatch ClearCache"
    assert set(Schema(version).methods) == set(calls.split())
