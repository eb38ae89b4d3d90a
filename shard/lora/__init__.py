"""LoRA adapters that requests choose between, beside one base model.

`open_adapters` checks PEFT folders against the model from their settings and headers, without torch.
`shard.lora.factors` then reads their matrices for a back end.
"""

from shard.lora.adapter import ROLES, LoraAdapter, Update, open_adapters

__all__ = ["ROLES", "LoraAdapter", "Update", "open_adapters"]
