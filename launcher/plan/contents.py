"""The checks on a checkpoint's own files."""

from contextlib import suppress

from launcher.plan.finding import Finding, ok, warn
from launcher.settings.options import Options
from shard.backends.profiles import profile_of
from shard.checkpoint.architecture import has_own_code
from shard.checkpoint.definitive import load_definitive
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.pooled import verdict_ids
from shard.checkpoint.quantised.shelf import Format
from shard.checkpoint.s3 import Prefix
from shard.checkpoint.tensors import parameter_count
from shard.checkpoint.tokenizer import SETTINGS, TokenizerFiles, named_templates
from shard.checkpoint.weights import NeedsDownload, find_weights, take_inventory
from shard.config import DTYPE_BYTES, ShardConfig
from shard.model.readout import Verdict
from shard.system.files import bytes_in, size, some
from shard.types import SetupError


def describe(checkpoint: Checkpoint) -> Finding:
    source, count = checkpoint.source, parameter_count(checkpoint.spec)
    parts = [source.name + (f" at {source.sha[:12]}" if source.sha else "")]
    if checkpoint.adapter:
        parts.append(f"a LoRA adapter for {checkpoint.base.name}")
    if checkpoint.optimum:
        parts.append(f"an optimum-neuron export with the weights of {checkpoint.base.name}")
    if count:
        parts.append(
            f"{count / 1e9:.1f} B parameters" if count >= 999.5e6 else f"{count / 1e6:.3g} M parameters"
        )
        if checkpoint.spec.raw.get("text_config"):
            parts[-1] += " in its text model"
    if not checkpoint.spec.task.generates:
        parts.insert(-1, checkpoint.spec.model_type)
    oddities = checkpoint.oddities()
    summary = "; ".join([", ".join(parts), *oddities])
    return warn(summary) if oddities else ok(summary)


def describe_expansion(checkpoint: Checkpoint, quantised: Format, config: ShardConfig) -> Finding:
    needs = profile_of(config).memory(checkpoint.spec, config)
    when = "before the adapter is merged" if checkpoint.adapter else "as it loads"
    amount = size(needs.weights) if needs else f"{DTYPE_BYTES[config.dtype]} bytes a parameter"
    return ok(
        f"{quantised.title}, expanded {when} to {amount} in {config.quantize or config.dtype}; "
        "activations and the KV cache are not quantised"
    )


def check_weights(checkpoint: Checkpoint, options: Options) -> Finding:
    files, adapter = find_weights(checkpoint.base), checkpoint.adapter
    kind = f"{len(files.names)} {'safetensors' if files.is_safetensors else 'pickle'} file(s)"
    if adapter and adapter.source.is_fetched([adapter.weights]):
        adapter.check_weights()
    source, runs_code = files.source, options.trust_remote_code and has_own_code(checkpoint.spec)
    if source.is_fetched(files.names):
        inventory = take_inventory(files, checkpoint.spec, runs_code)
        return ok(f"{len(inventory)} tensors in {kind}, {size(bytes_in(source.fetch(files.names)))}")
    if isinstance(prefix := source.snapshot, Prefix) and files.is_safetensors:
        names = list(map(source.in_repository, files.names))
        with suppress(NeedsDownload):
            inventory = take_inventory(files, checkpoint.spec, runs_code, prefix.headers(names))
            stored = sum(prefix.files[name].size for name in names)
            return ok(f"{len(inventory)} tensors in {kind} on S3, {size(stored)}")
    place = "the hub" if source.on_hub else "S3"
    return ok(f"{kind} on {place}; their tensors are checked once they are downloaded")


def check_tokenizer(checkpoint: Checkpoint, options: Options) -> Finding:
    files = TokenizerFiles.find(checkpoint, options.tokenizer_config_path, options.trust_remote_code)
    checkpoint.generation_config()
    templates = named_templates(files.chat_settings())
    chat, flaw = "", None
    if checkpoint.spec.task.generates:
        chat, flaw = f", with {'a' if templates else 'no'} chat template", _check_templates(templates, files)
    elif pooled := checkpoint.pooled:
        from launcher.chat.templates import ChatTemplates
        from launcher.chat.text_template import TextTemplate

        family, name = checkpoint.spec.model_type, checkpoint.source.name
        if TextTemplate.of(pooled, family, ChatTemplates(files.chat_settings()), name):
            chat = "; texts go through a chat template"
    if files.needs_conversion:
        return flaw or ok(f"to be converted from {files.vocabulary[0].name}{chat}")
    tokenizer = load_definitive(files.vocabulary[0], files.settings())
    count, known = tokenizer.get_vocab_size(), checkpoint.spec.outline.vocab_size
    for step in checkpoint.pooled.readout.steps if checkpoint.pooled else ():
        if isinstance(step, Verdict):
            verdict_ids(step, tokenizer.token_to_id, checkpoint.source.name)
    if 0 < known < count and not checkpoint.adapter:  # an adapter may bring a larger embedding
        return warn(
            f"it has {count} tokens and the model only {known}, so a prompt with one of the rest is refused",
            "use the tokenizer that the model was trained with.",
        )
    return flaw or ok(f"{count} tokens{chat}")


def _check_templates(templates: dict[str, str], files: TokenizerFiles) -> Finding | None:
    """A model's own broken template costs only its chat routes. One that the user has named is refused."""
    if not templates:
        return None
    from jinja2 import TemplateSyntaxError

    from launcher.chat.templates import ChatTemplate

    is_override = files.overrides_template
    where = files.override if is_override else some([str(path) for path in files.templates]) or SETTINGS
    faults = [] if "default" in templates else [f"no chat template in {where} is named default"]
    for name in sorted(templates.keys() & {"default", "tool_use"}):
        try:
            ChatTemplate(templates[name], {})
        except TemplateSyntaxError as error:
            faults.append(
                f"the {name} chat template in {where} is broken at line {error.lineno}: {error.message}"
            )
        except (RecursionError, SyntaxError):  # Python's own limits on the code that Jinja writes
            faults.append(f"the {name} chat template in {where} is nested too deeply")
    if faults and is_override:
        raise SetupError(f"Chat requests would fail: {'; '.join(faults)}", "correct that file.")
    fix = "correct it, or name a file that has a sound one with --tokenizer-config-path."
    return warn(f"chat requests will fail: {'; '.join(faults)}", fix) if faults else None
