"""Tiny random encoders that are the same on every stack, and ways to load and ask one."""

import json
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from launcher.front.answers.spans import Passage, Search, best_answers
from shard.backends.load import load_encoder
from shard.backends.neuron import compile_workers
from shard.backends.neuron.native.compiling import compile_graphs, trace_graphs
from shard.backends.neuron.native.profile import checked_layout
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from tests.answering.questions import ALL
from tests.support.native import _compile_here

REAL = "distilbert/distilbert-base-cased-distilled-squad"
_BERT_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
FAMILIES = {
    "distilbert": ("DistilBert", {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4}),
    "bert": ("Bert", _BERT_SIZES),
    "roberta": ("Roberta", {**_BERT_SIZES, "type_vocab_size": 1, "layer_norm_eps": 1e-5, "pad_token_id": 1}),
}
_WORDS = sorted({word for word in ALL.split() if word.isascii() and word.isalpha()})


_OTHER_FAMILIES = {"xlm-roberta": ("XLMRoberta", FAMILIES["roberta"][1])}


def write_encoder(folder, family, head="ForQuestionAnswering", **overrides):
    """transformers' own class gives the tensors' names and shapes, and each name seeds its values."""
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    name, sizes = (FAMILIES | _OTHER_FAMILIES)[family]
    tokenizer = _byte_pairs() if "roberta" in family else _word_pieces()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"model_max_length": 512} | ({} if "roberta" in family else {"do_lower_case": False})
    if family == "xlm-roberta":  # whose own class would make another tokenizer of the file
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {
        "model_type": family,
        "architectures": [name + head],
        "vocab_size": tokenizer.get_vocab_size(),
        "max_position_embeddings": 514 if "roberta" in family else 512,
        **sizes,
        **overrides,
    }
    (folder / "config.json").write_text(json.dumps(config))
    model = getattr(transformers, name + head)(transformers.AutoConfig.from_pretrained(folder))
    tensors = {}
    for key, tensor in model.named_parameters():
        values = np.random.RandomState(zlib.crc32(key.encode())).normal(0, 0.2, tuple(tensor.shape))
        tensors[key] = (values + key.lower().endswith("norm.weight")).astype(np.float32)
    save_file(tensors, str(folder / "model.safetensors"), {"format": "pt"})
    return folder


def _word_pieces():
    letters = sorted(set(ALL.replace("東", "")) - set(" \n"))
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = dict.fromkeys([*specials, *letters, *(f"##{letter}" for letter in letters), *_WORDS])
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _byte_pairs():
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    merges = sorted({(f"Ġ{word[:at]}", word[at]) for word in _WORDS for at in range(len(word))})
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.add_special_tokens(specials)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def settings(folder, backend="cpu", length=384, **fields):
    shape = {"max_batch_size": 4, "max_input_tokens": length, "max_total_tokens": length}
    engine = {"backend": backend, "neuron_engine": "native", "emulate": backend == "neuron"}
    return ShardConfig(str(folder), **{"task": "question-answering", **shape, **engine, **fields})


def load(folder, backend, scratch, **fields):
    """Compiles without forking, which would take longer than the rest of a test."""
    config = settings(folder, backend, compiled_dir=str(scratch), **fields)
    if backend == "neuron":
        with mock.patch.object(compile_workers, "compile_all", _compile_here):
            compile_graphs(config, ModelSpec.of(config), Path(scratch), 1, lambda done, total: None)
    return load_encoder(config)


def traced(config):
    return trace_graphs(checked_layout(ModelSpec.of(config), config))


def tokenizer_of(folder):
    return Tokenizer.from_file(str(Path(folder, "tokenizer.json")))


def ask(encoder, tokenizer, question, context, max_seq_len=384, doc_stride=None, **search):
    """In the pipeline's shape."""
    passage = Passage(tokenizer, question, context, max_seq_len, doc_stride)
    logits = encoder.encode([passage.window(number) for number in range(len(passage))])
    answers = best_answers(passage, logits, Search(**search))
    return answers[0] if len(answers) == 1 else answers
