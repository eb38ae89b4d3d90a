"""Chooses the batched decoder or transformers for a model, and loads it."""

import os

import torch
from loguru import logger

from shard.backends.base import Backend
from shard.backends.cpu.backend import BatchedBackend, CpuBackend
from shard.backends.cpu.decoder import Decoder
from shard.backends.cpu.memory import limit_kernel_caches
from shard.backends.cpu.rope import architecture_of
from shard.backends.cpu.support import check_takes_adapters, unsupported_feature
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.lora import open_adapters
from shard.processor import has_instructions, thread_count
from shard.types import SetupError


def load_cpu(config: ShardConfig, spec: ModelSpec) -> Backend:
    if not os.environ.get("OMP_NUM_THREADS"):  # torch has already obeyed it otherwise
        torch.set_num_threads(thread_count(torch.get_num_threads()))
    logger.info(f"Computing in {config.dtype} on {torch.get_num_threads()} CPU thread(s)")
    check_takes_adapters(spec, config)
    feature = unsupported_feature(spec, config)
    if feature is None:
        limit_kernel_caches()
        adapters = open_adapters(config.lora_adapters, architecture_of(spec))
        return BatchedBackend(Decoder(config, spec, adapters), config)
    logger.info(f"Running through transformers, a request at a time: the batched decoder lacks {feature}")
    if config.dtype != "float32" and not has_instructions(config.dtype):
        logger.warning(f"This CPU has no {config.dtype} products, so --dtype float32 will likely be faster")
    from shard.backends.cpu.plain import PlainModel  # importing transformers takes seconds

    try:
        return CpuBackend(PlainModel(config, spec), config)
    except SetupError as error:
        if spec.architecture is None:
            raise
        raise SetupError(f"The batched decoder lacks {feature}. {error.cause}", error.fix) from error
