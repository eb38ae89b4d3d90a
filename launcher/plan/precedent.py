"""The blocks of a model that nobody is known to have run rightly on Inferentia2 or Trainium 1."""

from collections.abc import Callable

from launcher.plan.finding import Finding, warn
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.blocks.gated_delta import GatedDelta
from shard.model.blocks.latent_attention import LatentAttention
from shard.model.blocks.layer_embedding import LayerEmbedding
from shard.model.blocks.mamba import Mamba
from shard.model.blocks.short_convolution import ShortConvolution

# What is known comes from the ports in aws-neuron/neuronx-distributed-inference, by their authors' account.
_UNPROVEN: dict[str, Callable[[Architecture], object]] = {
    "the gated delta rule (it has run only on Trainium 2, and another form of it crashed the compiler)": (
        lambda model: model.blocks(GatedDelta)
    ),
    "Mamba-2 (it has given right answers only on Trainium 2)": lambda model: model.blocks(Mamba),
    "the short convolution (it has run on Trainium 1, unchecked)": lambda model: model.blocks(
        ShortConvolution
    ),
    "attention sinks": lambda model: any(each.has_sinks for each in model.blocks(Attention)),
    "latent attention": lambda model: model.blocks(LatentAttention),
    "keys that layers share": lambda model: any(each.shares_keys for each in model.blocks(Attention)),
    "embeddings for each layer": lambda model: model.blocks(LayerEmbedding),
}


def precedent_warning(model: Architecture) -> Finding | None:
    if not (unproven := [name for name, is_in in _UNPROVEN.items() if is_in(model)]):
        return None
    return warn(
        f"no precedent on this chip for {'; '.join(unproven)}",
        "compile with `neuron-shard export`, which needs no device, and run `neuron-shard verify` on one.",
    )
