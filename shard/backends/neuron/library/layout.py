"""How transformers-neuronx arranges a model: its families, their batching, and the KV heads on a core."""

from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.model.blocks.attention import Attention

CONTINUOUS_FAMILIES = ("llama", "mistral", "mixtral")
FAMILIES = (*CONTINUOUS_FAMILIES, "gpt2", "opt", "bloom")


def builds_optimum_graphs(config: ShardConfig) -> bool:
    """optimum-neuron has no graph for prompt logits, so asking for them rules its graphs out."""
    return config.optimum_graphs and not config.enable_prefill_logprobs


def batches_continuously(spec: ModelSpec, config: ShardConfig) -> bool:
    if builds_optimum_graphs(config):
        return spec.model_type in ("llama", "mistral") and config.max_batch_size > 1
    return spec.model_type in CONTINUOUS_FAMILIES


def attention_of(spec: ModelSpec) -> Attention:
    """The library builds every layer like the first."""
    return spec.outline.layers[0].mixer


def shortest_window(spec: ModelSpec) -> int | None:
    return min(filter(None, (layer.mixer.window for layer in spec.outline.layers)), default=None)


def expert_count(spec: ModelSpec) -> int:
    return int(spec.raw.get("num_local_experts", 8))


def kv_heads_per_core(spec: ModelSpec, num_cores: int) -> int:
    """KV heads in each core's cache. Where they do not divide, the library pads or replicates them."""
    heads, kv_heads = attention_of(spec).num_heads, attention_of(spec).num_kv_heads
    if kv_heads % num_cores == 0:
        return kv_heads // num_cores
    heads_per_core = -(-heads // num_cores)
    padding = heads_per_core * num_cores - heads
    if kv_heads < heads and num_cores % kv_heads == 0 and padding % kv_heads == 0:
        return 1
    return 1 if heads_per_core * kv_heads == heads else heads_per_core
