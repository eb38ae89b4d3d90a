"""A random Llama that compiles in minutes, for trying a device or a compiler with no download. No torch."""

import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shard.system.files import write_json

# Its heads have a real model's size, as the compiler is made for those. On two cores its vocabulary is
# padded, and each core's share has ids above 65,535.
_VOCABULARY, _HIDDEN, _INNER, _HEADS, _KV_HEADS, _LAYERS = 140_000, 256, 512, 4, 2, 2
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def write_tiny_model(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    }
    write_json(folder / "config.json", config)
    save_file(_tensors(), folder / "model.safetensors", {"format": "pt"})

    tokens = [*_SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **_SPECIAL})


def _tensors() -> dict[str, np.ndarray]:
    """Each product keeps its input's size, so that a fault anywhere shows in the logits."""
    chance, shared = np.random.default_rng(0), _HIDDEN * _KV_HEADS // _HEADS

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> np.ndarray:
        values = chance.standard_normal((outputs, inputs), np.float32)
        values *= gain / math.sqrt(inputs)
        return values.astype(np.float16)

    ones = np.ones(_HIDDEN, np.float16)
    tensors = {"model.embed_tokens.weight": matrix(_VOCABULARY, _HIDDEN, 2.0), "model.norm.weight": ones}
    for layer in range(_LAYERS):
        own = {
            "input_layernorm": ones,
            "self_attn.q_proj": matrix(_HIDDEN, _HIDDEN, 2.0),  # so that attention is far from even
            "self_attn.k_proj": matrix(shared, _HIDDEN),
            "self_attn.v_proj": matrix(shared, _HIDDEN),
            "self_attn.o_proj": matrix(_HIDDEN, _HIDDEN),
            "post_attention_layernorm": ones,
            "mlp.gate_proj": matrix(_INNER, _HIDDEN),
            "mlp.up_proj": matrix(_INNER, _HIDDEN),
            "mlp.down_proj": matrix(_HIDDEN, _INNER),
        }
        tensors |= {f"model.layers.{layer}.{name}.weight": values for name, values in own.items()}
    return tensors
