"""LoRA adapters that requests choose between, beside one base model.

`open_adapters` checks PEFT folders against the model from their settings and headers, without torch.
`shard.lora.factors` then reads their matrices for a back end.
"""
