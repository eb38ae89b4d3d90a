"""Rebuild the descriptor set that the package ships: python proto/build.py [OUTPUT]

Generated _pb2.py files tie a package to one protobuf release. A descriptor set loads in all of them.
"""

import sys
from pathlib import Path

from grpc_tools import protoc

PROTO = Path(__file__).resolve().parent
SHIPPED = PROTO.parent / "shard" / "wire" / "generate.binpb"

if __name__ == "__main__":
    output = sys.argv[1] if len(sys.argv) > 1 else SHIPPED
    sources = sorted(path.name for path in PROTO.glob("*.proto"))
    sys.exit(protoc.main(["protoc", f"--proto_path={PROTO}", f"--descriptor_set_out={output}", *sources]))
