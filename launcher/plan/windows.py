"""The shape of an encoder, whose batch is so many windows of one length."""

from dataclasses import replace

from launcher.plan.choices import LIMITS, Choices
from launcher.plan.finding import Finding, ok, warn
from launcher.settings.options import Options, origin_of
from shard.artifact.manifest import MANIFEST
from shard.checkpoint.opening import Checkpoint
from shard.config import ShardConfig
from shard.tasks import Scoring
from shard.types import SetupError

_SHORTEST_WINDOW = 8


def resolve_windows(
    options: Options, checkpoint: Checkpoint, bare: ShardConfig, scoring: Scoring
) -> tuple[ShardConfig, dict[str, str]]:
    chosen, longest = Choices(), checkpoint.spec.outline.max_positions
    defaults = {
        "max_input_tokens": min(scoring.window_tokens, longest),
        "max_batch_size": scoring.batch_size,
        "dtype": "float32",
        "few_graphs": False,
    }
    for name, default in defaults.items():
        for each in (name, "max_total_tokens") if name == "max_input_tokens" else (name,):
            chosen.offer(name, options.asked(each), origin_of(options, each))
        if checkpoint.manifest and (bare.backend == "neuron" or name in LIMITS):
            chosen.offer(name, checkpoint.manifest.graphs.setting(name), f"the artifact's {MANIFEST}")
        chosen.offer(name, default, "the default")
    length, origin = chosen.values["max_input_tokens"], chosen.origins["max_input_tokens"]
    if not _SHORTEST_WINDOW <= length <= longest:
        raise SetupError(
            f"A window is to have {length} tokens (from {origin}), and the model has {longest} positions",
            f"set it to a length from {_SHORTEST_WINDOW} to {longest}; longer contexts are split.",
        )
    chosen.offer("max_total_tokens", length, origin)
    return replace(bare, neuron_engine="native", prefix_caching=False, **chosen.values), chosen.origins


def describe_windows(config: ShardConfig, options: Options) -> Finding:
    length = config.max_input_tokens
    summary = f"batches of {config.max_batch_size} window(s) of {length} tokens, {config.dtype}"
    if options.max_total_tokens in (None, length):
        return ok(summary)
    total, window = (origin_of(options, name) for name in ("max_total_tokens", "max_input_tokens"))
    return warn(f"{summary}; {total} has no effect beside {window}")
