"""The stand-in for neuronx-cc. Its NEFF is the graph itself, behind a marker and a checksum."""

import hashlib
import zlib

from loguru import logger

from shard.emulator.graph import Module
from shard.emulator.hardware import check_graph
from shard.emulator.hlo import read_hlo

_MARKER = b"neuron-shard emulated NEFF 1\n"
_DIGEST_BYTES = 32


def compile_module(module_bytes: bytes, flags: str = "", **options: object) -> bytes:
    digest = hashlib.sha256(module_bytes).digest()
    logger.info(f"Emulated compile of graph {digest.hex()[:20]}")
    return _MARKER + digest + zlib.compress(module_bytes)


def compile_hlo(serialized: bytes) -> bytes:
    """For the native engine, which writes XLA's own format."""
    module = read_hlo(serialized)
    check_graph(module)
    return compile_module(module.SerializeToString())


def read_neff(neff: bytes) -> Module:
    if not neff.startswith(_MARKER):
        raise RuntimeError("Invalid NEFF: the emulator runs only what it compiled itself")
    body = neff[len(_MARKER) :]
    try:
        module_bytes = zlib.decompress(body[_DIGEST_BYTES:])
    except zlib.error:
        module_bytes = b""
    if hashlib.sha256(module_bytes).digest() != body[:_DIGEST_BYTES]:
        raise RuntimeError("Invalid NEFF: its content does not match its checksum")
    return Module.parse(module_bytes)
