"""From a config to a back end that holds its cores."""

from pathlib import Path

from loguru import logger

from shard.backends.base import Backend, Capabilities
from shard.backends.neuron.failures import NeffMismatch, explained, explaining
from shard.backends.neuron.library.calls import copying
from shard.backends.neuron.library.compiling import compile_in_place
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.layout import Buckets, batches_continuously, buckets, flash_buckets
from shard.backends.neuron.library.model import open_model
from shard.backends.neuron.library.static import StaticBackend
from shard.backends.neuron.runtime import choose_meeting_point, runtime_environment
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


def load_neuron(config: ShardConfig, spec: ModelSpec) -> Backend:
    if config.compiled_dir and not any(Path(config.compiled_dir).glob("*.neff")):
        raise NeffMismatch(f"There is no NEFF in {config.compiled_dir}", "export the model again.")
    choose_meeting_point(config)
    with explained(config):
        model = open_model(config, spec)
        if config.compiled_dir:
            model.load(config.compiled_dir)
        else:
            compile_in_place(model)
        with runtime_environment(config):
            model.to_neuron()

    lengths = buckets(spec, config)
    logger.info(
        f"Graphs: prompts of {list(lengths.prompt)} tokens, decoding at {list(lengths.decode)} positions"
    )
    if config.emulate:  # it has no first-call costs, and long graphs take it many seconds
        lengths = Buckets(lengths.prompt[:1], lengths.decode[:1])
    capabilities = Capabilities.of(config, spec.outline.vocab_size, config.enable_prefill_logprobs)
    forward = explaining(model, config)
    if config.dtype == "float32":  # in 16 bits, the library's cast to float32 makes the copy
        forward = copying(forward)
    flash = flash_buckets(spec, config)
    if batches_continuously(spec, config):
        return ContinuousBackend(forward, capabilities, lengths, flash)
    # The models' own `reset` methods differ in their arguments; all of them come down to this one.
    return StaticBackend(forward, model.decoder_lm_head.reset, capabilities, lengths, flash)
