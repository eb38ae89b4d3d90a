"""The shape of an encoder, whose batch is so many windows of one length."""

from dataclasses import replace

from launcher.plan.choices import LIMITS, Choices
from launcher.plan.finding import Finding, ok, warn
from launcher.settings.options import Options, origin_of
from shard.artifact.manifest import MANIFEST
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.sentence_files import MODULES
from shard.checkpoint.tokenizer import SETTINGS
from shard.config import ShardConfig
from shard.model.readout import Dense
from shard.system.files import some
from shard.tasks import Scoring
from shard.types import SetupError

_SHORTEST_WINDOW = 8
_LONGEST_ON_NEURON = 4096  # by default, since a graph holds the scores of all pairs of tokens


def resolve_windows(
    options: Options, checkpoint: Checkpoint, bare: ShardConfig, scoring: Scoring
) -> tuple[ShardConfig, dict[str, str]]:
    chosen, longest = Choices(), checkpoint.spec.outline.max_positions
    is_neuron, spec = bare.backend == "neuron", checkpoint.spec
    own = scoring.window_tokens or _trained_length(checkpoint)
    # A decoder is large, and was trained in 16 bits.
    dtype = "bfloat16" if is_neuron and spec.streamed_architecture else "float32"
    defaults = {
        "max_input_tokens": min(own, longest, _LONGEST_ON_NEURON if is_neuron else longest),
        "max_batch_size": scoring.batch_size,
        "dtype": dtype,
        "few_graphs": False,
    }
    for name, default in defaults.items():
        for each in (name, "max_total_tokens") if name == "max_input_tokens" else (name,):
            chosen.offer(name, options.asked(each), origin_of(options, each))
        if checkpoint.manifest and (is_neuron or name in LIMITS):
            chosen.offer(name, checkpoint.manifest.graphs.setting(name), f"the artifact's {MANIFEST}")
        is_models = name == "max_input_tokens" and default == own != scoring.window_tokens
        chosen.offer(name, default, "the model" if is_models else "the default")
    length, origin = chosen.values["max_input_tokens"], chosen.origins["max_input_tokens"]
    if not _SHORTEST_WINDOW <= length <= longest:
        longer = "" if scoring.pools else "; longer contexts are split"
        raise SetupError(
            f"A window is to have {length} tokens (from {origin}), and the model has {longest} positions",
            f"set it to a length from {_SHORTEST_WINDOW} to {longest}{longer}.",
        )
    chosen.offer("max_total_tokens", length, origin)
    return replace(bare, neuron_engine="native", prefix_caching=False, **chosen.values), chosen.origins


def describe_windows(config: ShardConfig, options: Options, checkpoint: Checkpoint) -> Finding:
    length = config.max_input_tokens
    summary = f"batches of {config.max_batch_size} window(s) of {length} tokens, {config.dtype}"
    if checkpoint.pooled:
        summary = (
            f"up to {config.max_batch_size} texts in a batch, each of up to {length} tokens, {config.dtype}"
        )
        if length < (own := _trained_length(checkpoint)):
            summary += f"; --max-input-tokens can be raised to the model's {own}"
    if options.max_total_tokens in (None, length):
        return ok(summary)
    total, window = (origin_of(options, name) for name in ("max_total_tokens", "max_input_tokens"))
    return warn(f"{summary}; {total} has no effect beside {window}")


def describe_output(checkpoint: Checkpoint) -> Finding:
    pooled = checkpoint.pooled
    assert pooled
    if pooled.labels:
        return ok(f"scores for {some(list(pooled.labels), 8)}" if pooled.labels[1:] else "one score")
    files, dense = pooled.files, sum(isinstance(step, Dense) for step in pooled.readout.steps)
    parts = [
        f"{pooled.dimensions} dimensions by {' and '.join(pooled.readout.modes)} pooling",
        *[f"{dense} dense layer(s)"] * bool(dense),
        "normalised" if files.normalises else "not normalised",
        *[f"prompts {some(list(files.prompts), 8)}"] * any(files.prompts.values()),
    ]
    if files.names:
        return ok(", ".join(parts))
    return warn(
        f"{', '.join(parts)}. That is the default of sentence-transformers, since there is no {MODULES}",
        "if the model was trained with another pooling, save it with that library and serve the result.",
    )


def _trained_length(checkpoint: Checkpoint) -> int:
    """As sentence-transformers finds it."""
    assert checkpoint.pooled
    stated = checkpoint.pooled.files.max_length or checkpoint.base.json(SETTINGS).get("model_max_length")
    positions = checkpoint.spec.outline.max_positions
    return int(min(stated, positions)) if isinstance(stated, int | float) and stated > 0 else positions
