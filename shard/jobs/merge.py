"""`python -m shard.jobs.merge BASE ADAPTER OUT TRUST`: merge a LoRA adapter onto its base model."""

from pathlib import Path

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from shard.files import some
from shard.jobs.frame import run_job
from shard.pickles import load_pickle
from shard.types import SetupError

_WRONG_BASE = "set base_model_name_or_path in adapter_config.json to the model that it was trained on."


def merge(base: str, adapter: str, out: str, trust: str) -> None:
    """ADAPTER is its weight file, with adapter_config.json beside it."""
    weights = _load(Path(adapter))
    model = AutoModelForCausalLM.from_pretrained(base, torch_dtype="auto", trust_remote_code=trust == "True")
    _fit_vocabulary(model, weights)
    settings = PeftConfig.from_pretrained(str(Path(adapter).parent))
    if not getattr(settings, "ensure_weight_tying", False):
        _untie_if_tuned(model, weights)
    try:
        wrapped = get_peft_model(model, settings)
        _check_names(wrapped, weights)
        set_peft_model_state_dict(wrapped, weights)
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise SetupError(f"The adapter does not fit its base model: {cause}", _WRONG_BASE) from error
    merged = wrapped.merge_and_unload(safe_merge=True)
    if merged.get_output_embeddings().weight.data_ptr() != merged.get_input_embeddings().weight.data_ptr():
        merged.config.tie_word_embeddings = False  # one was trained alone; tying again would lose it
    merged.save_pretrained(out, max_shard_size="2GB")


def _load(path: Path) -> dict[str, torch.Tensor]:
    return load_file(path) if path.suffix == ".safetensors" else load_pickle(path)


def _name_of(module: torch.nn.Module, model: PreTrainedModel) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def _fit_vocabulary(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> None:
    """An adapter trained with added tokens carries the whole enlarged embedding."""
    embedding = model.get_input_embeddings()
    path = _name_of(embedding, model)
    for name, tensor in weights.items():
        is_embedding = name.endswith((f".{path}.weight", f".{path}.base_layer.weight"))
        if is_embedding and len(tensor) != embedding.num_embeddings:
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
            return


def _untie_if_tuned(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> None:
    """Merging into one of a tied pair would change the other too, as training never did."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tuned = [f".{_name_of(module, model)}.lora_" for module in (embedding, head)]
    if head.weight is embedding.weight and any(part in name for part in tuned for name in weights):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False


def _check_names(wrapped: torch.nn.Module, weights: dict[str, torch.Tensor]) -> None:
    """peft passes over tensors that it cannot place, which would serve the base model as if tuned."""
    wanted = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    if missing := [name for name in wanted if name not in weights and "base_layer" not in name]:
        raise ValueError(f"it lacks {some(missing)}")
    if unplaced := [name for name in weights if "lora_" in name and name not in wanted]:
        raise ValueError(f"there is no place for {some(unplaced)}")


if __name__ == "__main__":
    run_job(merge)
