"""Chooses the batched decoder or transformers for a model, and loads it."""

import os

import torch
from loguru import logger

from shard.backends.base import Backend, Encoder
from shard.backends.cpu.decoder import Decoder
from shard.backends.cpu.encoder import CpuEncoder
from shard.backends.cpu.profile import check_takes_adapters, unsupported_feature
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.processor import has_instructions, thread_count
from shard.types import SetupError

_KERNELS = 30  # about six sizes of batch


def load_cpu(config: ShardConfig, spec: ModelSpec) -> Backend | Decoder:
    _set_threads(config)
    check_takes_adapters(spec, config)
    feature = unsupported_feature(spec, config)
    if feature is None:
        _limit_kernel_caches()
        return Decoder(config, spec.outline)
    logger.info(f"Running through transformers, a request at a time: the batched decoder lacks {feature}")
    if config.dtype != "float32" and not has_instructions(config.dtype):
        logger.warning(f"This CPU has no {config.dtype} products, so --dtype float32 will likely be faster")
    from shard.backends.cpu.plain import PlainBackend  # importing transformers takes seconds

    try:
        return PlainBackend(config, spec)
    except SetupError as error:
        if spec.architecture is None:
            raise
        raise SetupError(f"The batched decoder lacks {feature}. {error.cause}", error.fix) from error


def load_cpu_encoder(config: ShardConfig, spec: ModelSpec) -> Encoder:
    _set_threads(config)
    _limit_kernel_caches()
    return CpuEncoder(config, spec)


def _set_threads(config: ShardConfig) -> None:
    if not os.environ.get("OMP_NUM_THREADS"):  # torch has already obeyed it otherwise
        torch.set_num_threads(thread_count(torch.get_num_threads()))
    logger.info(f"Computing in {config.dtype} on {torch.get_num_threads()} CPU thread(s)")


def _limit_kernel_caches() -> None:
    """oneDNN compiles a kernel of up to 1 MB for each shape of product, and would keep a thousand.

    It and torch's cache in front of it read these variables when they are first used.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KERNELS))
