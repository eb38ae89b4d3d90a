"""Random LoRA adapters, written by peft, and peft as their oracle."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from launcher.plan.planner import Planner
from tests.support.models import Oracle
from tests.support.settings import settings_of

# Between them: different ranks and targets, both patterns, rsLoRA, and a layer that is left alone.
ADAPTERS = {
    "everywhere": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "attention": {
        "r": 4,
        "lora_alpha": 6,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "qkv_proj"],
    },
    "uneven": {
        "r": 3,
        "lora_alpha": 5,
        "target_modules": ["k_proj", "o_proj", "up_proj", "gate_up_proj", "down_proj"],
        "rank_pattern": {"o_proj": 5},
        "alpha_pattern": {r"layers\.1\.mlp\.down_proj": 11},
        "layers_to_transform": [1],
    },
}


def write_adapter(folder, model_dir, spread=0.1, **settings):
    """`settings` are LoraConfig's. B is random, with this standard deviation, as if it had been trained."""
    import torch
    from peft import LoraConfig, get_peft_model

    base = Oracle(model_dir).model
    torch.manual_seed(len(str(settings)))
    model = get_peft_model(base, LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=spread)
    model.save_pretrained(folder)
    return Path(folder)


@functools.cache
def three_adapters(model_dir):
    """ADAPTERS for this model, as ShardConfig.lora_adapters. Do not edit the folders."""
    root = Path(tempfile.mkdtemp(prefix="adapters-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return tuple((name, str(write_adapter(root / name, model_dir, **ADAPTERS[name]))) for name in ADAPTERS)


@functools.lru_cache(maxsize=8)
def adapter_oracle(model_dir, adapter_dir):
    from peft import PeftModel

    adapted = Oracle(model_dir)
    adapted.model = PeftModel.from_pretrained(adapted.model, str(adapter_dir)).eval()
    return adapted


def options_for(model, *flags):
    return settings_of("--model-id", str(model), *map(str, flags)).options()


def verdict(model, folder, *flags):
    """What doctor finds of the folder as the adapter `mine`: the status and the text."""
    found = Planner(options_for(model, "--lora-adapters", f"mine={folder}", *flags), "doctor")
    return found.findings["adapters"].status, str(found.findings["adapters"])
