"""Tiny random models, the two real ones, and transformers as the oracle for both."""

import atexit
import copy
import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from shard.system.files import read_optional_json
from tests.support.recent_models import PUBLISHED_WITHIN, RECENT

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE4 = "ibm-granite/granite-4.0-350m"
GPT2 = "openai-community/gpt2"

VOCAB_SIZE = 331  # prime, so that no core count divides it
UNK, BOS, EOS, END_OF_TURN = 0, 1, 2, 3
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = (
    "The capital of France is Paris. Paris lies on the Seine, and the Seine runs to the sea. "
    "A shard turns tokens into logits while a router turns requests into batches. "
    "Once upon a time there was a little model that wanted to tell the truth about everything."
)

TINY_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 500000.0,  # not the default, so that losing it shows
    "initializer_range": 0.2,
}
_GEMMA_2 = {
    **TINY_LLAMA,
    "head_dim": 16,
    "query_pre_attn_scalar": 9,
    "sliding_window": 11,
    "final_logit_softcapping": 6.0,
}
FAMILIES = {
    "llama": TINY_LLAMA,
    "mistral": {**TINY_LLAMA, "sliding_window": None},
    "mixtral": {**TINY_LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": TINY_LLAMA,
    "qwen3": {**TINY_LLAMA, "head_dim": 16},
    "phi3": TINY_LLAMA,
    "gemma": {**TINY_LLAMA, "head_dim": 16},
    "gemma2": {**_GEMMA_2, "attn_logit_softcapping": 4.0},
    "gemma3_text": {
        **_GEMMA_2,
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "granite": {
        **TINY_LLAMA,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
        "logits_scaling": 1.7,
    },
    "smollm3": {**TINY_LLAMA, "num_hidden_layers": 3, "no_rope_layer_interval": 2},
    "arcee": TINY_LLAMA,
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.2},
    "opt": {
        "hidden_size": 48,
        "word_embed_proj_dim": 48,
        "ffn_dim": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "init_std": 0.2,
    },
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
}

_LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


def longrope(pairs, trained=128):
    """Phi-3's settings for LongRoPE, which holds for sequences of up to `trained` tokens."""
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.3, 2.0))
    scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
    return {"original_max_position_embeddings": trained, "rope_scaling": scaling}


# Each family of shard.families with its special features switched on: name -> (model_type, overrides).
FEATURED = {
    "llama": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {**_LLAMA_3_ROPE, "original_max_position_embeddings": 32},
        },
    ),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 16}),
    "mixtral": ("mixtral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-windowed": ("qwen2", _LATE_WINDOW),
    "qwen3": (
        "qwen3",
        {
            **_LATE_WINDOW,
            "attention_bias": True,
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        },
    ),
    "phi3": ("phi3", longrope(6)),
    "phi4": ("phi3", {**longrope(4), "partial_rotary_factor": 0.7, "sliding_window": 13}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {}),
    "gemma3_text": ("gemma3_text", {}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "smollm3": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "arcee": ("arcee", {"attention_bias": True, "mlp_bias": True}),
    **RECENT,
}
MULTIMODAL = {"gemma3": "gemma3_text", "mistral3": "mistral", "llava": "llama"}  # -> the text model
# transformers 4.47 has these families, but lacks a feature or applies a window to the wrong layers.
_NEED_VERSION_5 = {"qwen2-windowed", "phi4"}


def write_tokenizer(folder):
    """A byte-level BPE of VOCAB_SIZE tokens that adds BOS and has a chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<unk>", "<s>", "</s>", "<|eot|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiny_model(folder, family="llama", **overrides):
    from transformers import AutoModelForCausalLM

    return _write(folder, AutoModelForCausalLM.from_config, _tiny_config(family, **overrides))


def write_featured_model(folder, name, **overrides):
    """A model of FEATURED or MULTIMODAL. Skips the test where the installed transformers is no oracle."""
    import transformers

    if name in _NEED_VERSION_5 and transformers.__version__.startswith("4."):
        pytest.skip(f"transformers {transformers.__version__} does not compute {name} as later versions do")
    if name in RECENT:
        return _write_recent(folder, *RECENT[name], **overrides)
    if name in FEATURED:
        family, features = FEATURED[name]
        return write_tiny_model(folder, family, **{**features, **overrides})
    text = _tiny_config(MULTIMODAL[name], **overrides)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4}
    config = _config(
        name,
        text_config=text.to_dict(),
        vision_config={**vision, "image_size": 32, "patch_size": 2},
        image_token_index=VOCAB_SIZE,  # which no test sends
        tie_word_embeddings=text.tie_word_embeddings,
    )
    return _write(folder, transformers.AutoModelForImageTextToText.from_config, config)


def _write_recent(folder, family, features, **overrides):
    import transformers

    plain = {key: value for key, value in TINY_LLAMA.items() if key != "rope_theta"}
    text = _tiny_config(family, **plain | features | overrides)
    if family not in PUBLISHED_WITHIN:
        return _write(folder, transformers.AutoModelForCausalLM.from_config, text)
    name, around = PUBLISHED_WITHIN[family]
    is_tied = getattr(text, "tie_word_embeddings", False) and family != "qwen3_vl_moe_text"
    config = _config(name, text_config=text.to_dict(), tie_word_embeddings=is_tied, **around)
    return _write(folder, transformers.AutoModelForImageTextToText.from_config, config)


@functools.cache
def featured_model(name):
    """`write_featured_model`, once for each test run. Do not edit the folder."""
    folder = tempfile.mkdtemp(prefix=f"tiny-{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_featured_model(folder, name)


def _tiny_config(family, **overrides):
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    return _config(family, **{**ids, **FAMILIES.get(family, {}), **overrides})


def _config(family, **settings):
    import transformers

    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family} to compare with")
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))


def _write(folder, build, config):
    import torch

    torch.manual_seed(0)
    model = build(config)
    with torch.no_grad():
        # Norm weights start at 1 and biases at 0, which would hide their being dropped.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
        # So do some buffers and the experts' biases. A state that decays at once would hide being lost.
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):
                tensor.uniform_(-4, 1)
            elif tensor.is_floating_point() and tensor.min() == tensor.max():
                tensor.add_(0.2 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    write_tokenizer(Path(folder))
    return Path(folder)


@functools.cache
def real_model(model_id):
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(model_id, allow_patterns=["*.json", "*.jinja", "*.txt", "model.safetensors"])
    )


class Oracle:
    """What transformers computes in float32, with no cache."""

    def __init__(self, folder):
        import transformers
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        config = read_optional_json(Path(folder) / "config.json")
        auto = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
        # transformers' default attention leaves out the soft cap on scores and, in version 4, GPT-2's scales.
        rescales = config.get("scale_attn_by_inverse_layer_idx") or config.get("scale_attn_weights") is False
        options = {"attn_implementation": "eager"} if rescales or config.get("attn_logit_softcapping") else {}
        if not transformers.__version__.startswith("4."):  # the default takes only some widths
            options["experts_implementation"] = "eager"
        self.model = auto.from_pretrained(folder, **options).float().eval()
        if hasattr(getattr(self.model, "language_model", None), "lm_head"):
            self.model = self.model.language_model  # in transformers 4.47, the whole needs an image

    def logits(self, tokens):
        """[len(tokens), vocabulary]: the logits after each token."""
        import torch

        options = {"use_cache": False} if hasattr(self.model.config.get_text_config(), "use_cache") else {}
        with torch.no_grad():
            return self.model(torch.tensor([list(tokens)]), **options).logits[0].numpy()

    def logprobs(self, tokens):
        import torch

        return torch.from_numpy(self.logits(tokens)).log_softmax(-1).numpy()

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]


oracle = functools.lru_cache(maxsize=4)(Oracle)


def assert_greedy(folder, prompt, output):
    """`output`, as (id, logprob) pairs, is how transformers continues `prompt`."""
    ids, logprobs = map(list, zip(*output, strict=True))
    expected = oracle(folder).logprobs(prompt + ids)[len(prompt) - 1 : -1]
    assert ids == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(logprobs, expected.max(axis=1), rtol=0, atol=1e-3)
