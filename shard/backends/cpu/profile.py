"""What the CPU back end serves, and what that costs, from a config alone and without torch."""

from shard.backends.cpu.support import check_takes_adapters, unsupported_feature
from shard.backends.profile import Features, GraphPlan, MemoryNeeds, Profile, slot_bytes
from shard.checkpoint.architecture import check_loadable
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import exact_parameter_count
from shard.config import DTYPE_BYTES, ShardConfig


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
        count = exact_parameter_count(spec)
        if not count:
            return None
        weights = count * DTYPE_BYTES[config.dtype]
        return MemoryNeeds(weights, slot_bytes(spec, config, spec.num_kv_heads), host=weights)


PROFILE: Profile = CpuProfile()
