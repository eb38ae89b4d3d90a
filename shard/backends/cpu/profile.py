"""What the CPU back end serves, and what that costs, from a config alone and without torch."""

from shard.backends.pool import Pool
from shard.backends.profile import Chats, Features, GraphPlan, MemoryNeeds, Profile
from shard.checkpoint.architecture import check_loadable, has_own_code
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import parameter_count
from shard.config import DTYPE_BYTES, ShardConfig
from shard.lora.adapter import parameters_a_rank
from shard.system.files import some
from shard.types import SetupError


class CpuProfile:
    def check(self, spec: ModelSpec, config: ShardConfig) -> None:
        check_loadable(spec, config.model_id or config.model_dir, config.trust_remote_code)
        check_takes_adapters(spec, config)

    def capabilities(self, spec: ModelSpec, config: ShardConfig) -> Features:
        is_batched = unsupported_feature(spec, config) is None
        return Features(appends=is_batched, prompt_logits=True, max_drafts=config.speculate * is_batched)

    def graphs(self, spec: ModelSpec, config: ShardConfig) -> GraphPlan:
        return GraphPlan()

    def memory(self, spec: ModelSpec, config: ShardConfig) -> MemoryNeeds | None:
        count = parameter_count(spec)
        if not count:
            return None
        weights = count * DTYPE_BYTES[config.dtype]
        is_paged = unsupported_feature(spec, config) is None
        weights += adapter_room_bytes(spec, config) if is_paged else 0
        pool, cache, itemsize = Pool.of(spec.outline, config), 0, DTYPE_BYTES[config.dtype]
        has_wide_keys = is_paged and any(mixer.qkv_bias for mixer in spec.outline.attentions.values())
        pair_bytes = itemsize + (DTYPE_BYTES["float32"] if has_wide_keys else itemsize)
        for heads, window in spec.outline.states().values():
            paged = pool.groups[pool.group_of(window)].blocks * pool.block_size
            cache += heads.features * (paged if is_paged else config.full_batch_tokens)
        state = sum(
            convolution.kept * convolution.weight.split.features
            + (recurrence.features() if recurrence else 0)
            for convolution, recurrence in spec.outline.recurrent().values()
        )
        states = state * DTYPE_BYTES["float32"] * (pool.states if is_paged else config.max_batch_size)
        return MemoryNeeds(weights, cache * pair_bytes + states, host=weights, states=states)

    def token_seconds(self, spec: ModelSpec, config: ShardConfig, chats: Chats) -> None:
        return None


PROFILE: Profile = CpuProfile()


def adapter_room_bytes(spec: ModelSpec, config: ShardConfig) -> int:
    """Once it is full. Without compiled kernels, adapters are in float32."""
    ranks = config.max_loras * config.max_lora_rank
    return ranks and ranks * parameters_a_rank(spec.outline) * DTYPE_BYTES["float32"]


def unsupported_feature(spec: ModelSpec, config: ShardConfig) -> str | None:
    """What would keep the batched decoder from matching transformers on this model, if anything."""
    model = spec.architecture
    if model is None:
        return f"the {spec.model_type} family"
    if config.trust_remote_code and has_own_code(spec):
        return "the model's own code"
    if model.unimplemented:
        return " and ".join(model.unimplemented)
    if model.max_length and config.max_total_tokens > model.max_length:
        return f"{model.ropes[0].kind} RoPE past {model.max_length} tokens, which --max-total-tokens allows"
    return None


def check_takes_adapters(spec: ModelSpec, config: ShardConfig) -> None:
    if config.lora_adapters and (feature := unsupported_feature(spec, config)):
        raise SetupError(
            f"The adapters {some([name for name, _ in config.lora_adapters])} cannot be served: only the "
            f"batched decoder applies adapters per request, and it lacks {feature}",
            "leave out --lora-adapters, and pass one adapter as --model-id to merge it into its base.",
        )
