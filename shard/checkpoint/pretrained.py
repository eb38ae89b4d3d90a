"""A checkpoint as one of transformers' models. Unlike most of this package, it needs torch."""

from pathlib import Path
from typing import Any

import torch
import transformers

from shard.checkpoint.quantised.catalogue import KEY
from shard.checkpoint.tensor_files import TensorFiles

_DTYPE = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"


def load_expanded(
    loader: Any, folder: Path, settings: Any, dtype: torch.dtype, trust_remote_code: bool, **options: object
) -> Any:
    """What the auto class's `from_pretrained` gives for a quantised checkpoint, had that been expanded.

    transformers itself would want each format's library, and for most of them a GPU.
    """
    for section in (settings, getattr(settings, "text_config", None)):
        if hasattr(section, KEY):
            delattr(section, KEY)
    with torch.device("meta"):
        empty = loader.from_config(settings, trust_remote_code=trust_remote_code)
    tensors = {
        name: tensor for _, file in TensorFiles(folder, dtype).by_file() for name, tensor in file.items()
    }
    for name, module in empty.named_modules():
        is_unbiased = isinstance(module, torch.nn.Linear) and module.bias is None
        if is_unbiased and f"{name}.bias" in tensors and not tensors[f"{name}.bias"].any():
            del tensors[f"{name}.bias"]  # AutoGPTQ gives one to every projection
    return type(empty).from_pretrained(
        None, config=empty.config, state_dict=tensors, **{_DTYPE: dtype}, **options
    )
