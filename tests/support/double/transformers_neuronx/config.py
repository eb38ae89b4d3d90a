from dataclasses import dataclass


@dataclass
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int


@dataclass
class QuantizationConfig:
    quant_dtype: str = "s8"
    dequant_dtype: str = "f16"


@dataclass
class NeuronConfig:
    continuous_batching: ContinuousBatchingConfig | None = None
    quant: QuantizationConfig | None = None
    output_all_logits: bool = False
    fuse_qkv: bool = False
    attention_layout: str = "HSB"
