"""`python -m shard.jobs.merge BASE ADAPTER OUT TRUST TOKENS`: merge a LoRA adapter onto its base model."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import PreTrainedModel

from shard.checkpoint.adapter import ADAPTER_CONFIG, MERGE_CHANGES
from shard.checkpoint.architecture import has_own_code, stored_dtype
from shard.checkpoint.pretrained import load_expanded
from shard.checkpoint.spec import ModelSpec
from shard.families.catalogue import text_config
from shard.jobs.frame import run_job
from shard.lora.adapter import IMAGE_MODULES, LoraAdapter, open_adapter
from shard.lora.factors import load_tensors
from shard.lora.merging import fit_names, merge_plain
from shard.lora.settings import is_variant
from shard.system.files import read_json, some, write_json
from shard.system.progress import report
from shard.types import SetupError

Tensors = dict[str, torch.Tensor]
_WHOLE = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")  # a whole matrix, by its wrapper
# peft saves these copies along with whole embeddings, and never reads them.
_DUPLICATE = re.compile(r"\.(modules_to_save|original_module|(lm_head|embed_out)\.token_adapter)\.")
_WRONG_BASE = "set base_model_name_or_path in adapter_config.json to the model that it was trained on."


def merge(base: str, adapter: str, out: str, trust: str, tokens: str) -> None:
    """ADAPTER is its weight file, with adapter_config.json beside it. TOKENS counts its own tokenizer's."""
    spec, folder = ModelSpec.read(base), Path(adapter).parent
    runs_code = trust == "True" and has_own_code(spec)
    expanded = getattr(torch, stored_dtype(spec.raw) or "bfloat16")
    if spec.architecture and not runs_code and (plain := _plain(spec, folder, int(tokens))):
        merge_plain(Path(base), spec.architecture, plain, Path(out), expanded)
        return
    report(note="loading the base")
    model = _load(spec, Path(base), expanded, runs_code)
    rows = len(model.get_input_embeddings().weight)
    settings, weights = _settings(folder), load_tensors(Path(adapter))
    if spec.architecture:
        weights = fit_names(settings, weights, model, _name_of(model.get_input_embeddings(), model))
    _fit_vocabulary(model, weights, settings, int(tokens))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tuned = [f".{_name_of(module, model)}.lora_" for module in (embedding, head)]
    try:
        wrapped = get_peft_model(model, settings)
        _apply(wrapped, weights)
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise SetupError(f"The adapter does not fit its base model: {cause}", _WRONG_BASE) from error
    if head.weight is embedding.weight and any(part in name for part in tuned for name in weights):
        # Merging into one of a tied pair would change the other too, as training never did.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        _set_untied(model)
    report(note="adding the adapter")
    merged = wrapped.merge_and_unload(safe_merge=True)
    table, output = merged.get_input_embeddings().weight, merged.get_output_embeddings().weight
    changes: dict[str, object] = {} if len(table) == rows else {"vocab_size": len(table)}
    if output.data_ptr() != table.data_ptr() and spec.outline.tied_embeddings:
        _set_untied(merged)  # one was trained alone; tying again would lose it
        changes["tie_word_embeddings"] = False
    report(note="saving")
    merged.save_pretrained(out, max_shard_size="2GB")
    write_json(Path(out) / MERGE_CHANGES, changes)


def _plain(spec: ModelSpec, folder: Path, tokens: int) -> LoraAdapter | None:
    """The adapter, unless it needs peft."""
    has_peft = spec.model_type in transformers.CONFIG_MAPPING
    if has_peft and (tokens > spec.outline.vocab_size or spec.outline.unimplemented):
        return None
    try:
        return open_adapter(folder.name, folder, spec.outline)
    except SetupError as error:
        if has_peft:
            return None
        raise SetupError(
            f"The installed transformers does not know {spec.outline.family}, so only plain LoRA of the "
            f"layers' projections can be merged. {error.cause}",
            "check the adapter's base model, or merge it with peft where transformers is newer.",
        ) from error


def _load(spec: ModelSpec, base: Path, expanded: torch.dtype, runs_code: bool) -> PreTrainedModel:
    is_multimodal = text_config(spec.raw) is not spec.raw and not runs_code
    loader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    if spec.is_quantised:  # peft would round the merged weights to 4 bits again, and lose most of the adapter
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=runs_code)
        model, loading = load_expanded(loader, base, config, expanded, runs_code, output_loading_info=True)
    else:
        model, loading = loader.from_pretrained(
            base, torch_dtype="auto", trust_remote_code=runs_code, output_loading_info=True
        )
    # transformers fills in random numbers, as for experts that are stored in a form that it does not stack.
    if unread := sorted(name for name in loading["missing_keys"] if not IMAGE_MODULES.search(name)):
        raise SetupError(
            f"This adapter needs peft, and transformers finds no weights for {some(unread)} in its base",
            "merge it onto the model's unquantised checkpoint, as transformers saves it.",
        )
    return model


def _settings(folder: Path) -> LoraConfig:
    """peft drops the settings that are newer than itself, and would merge a variant as plain LoRA."""
    known = {each.name for each in dataclasses.fields(LoraConfig)}
    given = read_json(folder / ADAPTER_CONFIG)
    if unknown := [name for name, value in given.items() if value and name not in known and is_variant(name)]:
        raise SetupError(
            f"{ADAPTER_CONFIG} sets {some(unknown)}, which the installed peft does not know", "upgrade peft."
        )
    return PeftConfig.from_pretrained(str(folder))


def _name_of(module: torch.nn.Module, model: PreTrainedModel) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def _fit_vocabulary(model: PreTrainedModel, weights: Tensors, settings: LoraConfig, tokens: int) -> None:
    """To the size that the adapter's tensors show, and otherwise to its tokenizer, as peft's loader does."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows, table, output = len(embedding.weight), _name_of(embedding, model), _name_of(head, model)
    axes = {f".{name}.{part}": 0 for name in (table, output) for part in _WHOLE}
    axes |= {f".{table}.lora_embedding_A": -1, f".{output}.lora_B.weight": 0}
    shown = (
        weights[name].shape[axis] for end, axis in axes.items() for name in weights if name.endswith(end)
    )
    wanted = next(shown, max(rows, tokens))
    trained = getattr(settings, "trainable_token_indices", None) or []
    if isinstance(trained, dict):
        trained = [index for indices in trained.values() for index in indices]
    if max(trained, default=0) >= wanted:
        raise SetupError(
            f"The adapter trains token {max(trained)}, and its base and its tokenizer have only {wanted}",
            "save the tokenizer that it was trained with into the adapter's folder.",
        )
    if wanted != rows:
        PreTrainedModel.resize_token_embeddings(model, wanted, mean_resizing=False)  # LLaVA's own lacks that
        # transformers draws new rows from very close to the mean. The mean itself is the same each time.
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            for values in (parameter.data for parameter in module.parameters()):
                values[rows:] = values[:rows].mean(0, dtype=torch.float32)


def _set_untied(model: PreTrainedModel) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _apply(wrapped: torch.nn.Module, weights: Tensors) -> None:
    """peft passes over tensors that it cannot place, which would serve the base model as if tuned."""
    try:  # it also converts those of a family whose modules transformers 5 has fused
        placing = set_peft_model_state_dict(wrapped, dict(weights))
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from error
    unset = {name.replace(".default", "") for name in placing.missing_keys if "lora_" in name}
    if missing := [
        *filter(unset.__contains__, get_peft_model_state_dict(wrapped, save_embedding_layers=False))
    ]:
        raise ValueError(f"it lacks {some(missing)}")
    if unplaced := [name for name in placing.unexpected_keys if not _DUPLICATE.search(name)]:
        raise ValueError(f"there is no place for {some(unplaced)}")


if __name__ == "__main__":
    run_job(merge)
