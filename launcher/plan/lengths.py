"""The longest request and the longest prompt. Each follows from the other limits where it is left out."""

from launcher.plan.choices import POOL, Choices
from launcher.plan.pool import is_paged
from shard.backends.profiles import profile_of
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError

DEFAULT_TOTAL_TOKENS = 2048
_ROOM_TO_ANSWER = 1024  # beyond a prompt limit that was given alone


def choose_total(chosen: Choices, exported: Choices, spec: ModelSpec, bare: ShardConfig) -> None:
    name = "max_total_tokens"
    chosen.offer(name, exported.values.get(name), exported.origins.get(name, ""))
    wanted = (DEFAULT_TOTAL_TOKENS, "the default")
    if (prompt := chosen.values.get("max_input_tokens", 0)) + _ROOM_TO_ANSWER > DEFAULT_TOTAL_TOKENS:
        wanted = (prompt + _ROOM_TO_ANSWER, f"{chosen.origins['max_input_tokens']} + {_ROOM_TO_ANSWER}")
    longest = (spec.max_positions, profile_of(bare).capabilities(spec, bare).max_slot_length)
    bounds = [wanted, *((length, "the model's config.json") for length in longest if length)]
    if pool := chosen.values.get(POOL):
        slots = chosen.values.get("max_batch_size", 1)
        if slots > 1 and not is_paged(spec, bare) and (not prompt or pool // slots > prompt):
            bounds.append((max(1, pool // slots), f"{chosen.origins[POOL]} / {slots}"))
        bounds.append((pool, chosen.origins[POOL]))
    chosen.offer(name, *min(bounds, key=lambda bound: bound[0]))
    if chosen.values[name] < 2:
        raise SetupError(chosen.quote(name), "leave room for a prompt token and a generated one.")
    # A scaled RoPE reaches beyond the positions that config.json lists.
    if spec.max_positions and chosen.values[name] > spec.max_positions and not spec.rope_scaling:
        raise SetupError(
            f"{chosen.quote(name)}, and the model has {spec.max_positions} positions (from config.json)",
            f"set it to {spec.max_positions} or less.",
        )


def choose_input(chosen: Choices, exported: Choices) -> None:
    name, total = "max_input_tokens", chosen.values["max_total_tokens"]
    bounds = [(exported.values[name], exported.origins[name])] if name in exported.values else []
    if bounds and total > exported.values["max_total_tokens"] == exported.values[name] + 1:
        bounds = []  # it only followed the old total
    bounds.append((total - 1, "max_total_tokens - 1"))
    if budget := chosen.values.get("max_batch_prefill_tokens"):
        bounds.append((budget, chosen.origins["max_batch_prefill_tokens"]))
    chosen.offer(name, *min(bounds, key=lambda bound: bound[0]))
    if chosen.values[name] >= total:
        raise SetupError(
            f"{chosen.quote(name)} and {chosen.quote('max_total_tokens')}",
            "the total counts the prompt and the answer, so make it the larger.",
        )
    if budget and budget < chosen.values[name]:
        raise SetupError(
            f"{chosen.quote(name)} and {chosen.quote('max_batch_prefill_tokens')}",
            "the longest prompt must fit in one prefill, so raise the latter or leave it unset.",
        )
