"""Tiny random models, the two real ones, and transformers as the oracle for both."""

import functools
import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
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

_LLAMA_SHAPED = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 500000.0,  # not the default, so that losing it shows
    "initializer_range": 0.2,
}
FAMILIES = {
    "llama": _LLAMA_SHAPED,
    "mistral": {**_LLAMA_SHAPED, "sliding_window": None},
    "mixtral": {**_LLAMA_SHAPED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": _LLAMA_SHAPED,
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
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    config = AutoConfig.for_model(family, **{**ids, **FAMILIES.get(family, {}), **overrides})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Norm weights start at 1 and biases at 0, which would hide their being dropped.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    write_tokenizer(Path(folder))
    return Path(folder)


@functools.cache
def real_model(model_id):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model_id, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


class Oracle:
    """What transformers computes in float32, with no cache."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(folder).float().eval()

    def logits(self, tokens):
        """[len(tokens), vocabulary]: the logits after each token."""
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([list(tokens)])).logits[0].numpy()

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
