"""Tiny models with the files of sentence-transformers, and their fronts."""

import json
import shutil
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from launcher.plan.preparation import prepare
from launcher.settings.options import Options
from tests.answering.models import load, write_encoder
from tests.answering.questions import ALL, CAFE
from tests.support.encoders import encoder_front
from tests.support.models import featured_model, write_tiny_model

TEXTS = ["a", CAFE[:60], "with <pad> or [PAD] in it", ALL[:150], "The Harbour", ALL[900:990], "b c"]
NORMALIZE = ("Normalize", None)
PAIR_TEMPLATE = (
    "{% for each in messages %}<s>{{ each.role }}: {{ each.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>judge:{% endif %}"
)
_LOGITS = {"method": "forward", "method_output_name": "logits"}
IN_MESSAGES = {
    "modality_config": {"text": _LOGITS, "message": {**_LOGITS, "format": "flat"}},
    "module_output_name": "causal_logits",
    "transformer_task": "text-generation",
}


def pooling(*modes, size=32, **more):
    return "Pooling", {"word_embedding_dimension": size, "pooling_mode": list(modes or ["mean"]), **more}


def dense(inputs, outputs, activation="activation.Tanh", **more):
    function = f"torch.nn.modules.{activation}"
    return "Dense", {"in_features": inputs, "out_features": outputs, "activation_function": function, **more}


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_modules(folder, *modules, transformer=None, **settings):
    listed = []
    for number, (kind, config) in enumerate([("Transformer", None), *modules]):
        path = f"{number}_{kind}" if number else ""
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        listed.append(
            {
                "idx": number,
                "name": str(number),
                "path": path,
                "type": f"sentence_transformers.{package}.{kind}",
            }
        )
        if config is not None:
            (folder / path).mkdir()
            edit(folder / path / "config.json", **config)
            if shapes := _shapes(kind, config):
                random = np.random.RandomState(zlib.crc32(path.encode()))
                tensors = {
                    name: random.normal(0, 0.3, each).astype(np.float32) for name, each in shapes.items()
                }
                save_file(tensors, str(folder / path / "model.safetensors"), {"format": "pt"})
    (folder / "modules.json").write_text(json.dumps(listed))
    edit(folder / "sentence_bert_config.json", **{"max_seq_length": 200, **(transformer or {})})
    edit(folder / "config_sentence_transformers.json", **settings)
    return folder


def _shapes(kind, config):
    if kind == "LayerNorm":
        return dict.fromkeys(("norm.weight", "norm.bias"), config["dimension"])
    if kind != "Dense":
        return {}
    matrix = config["out_features"], config["in_features"]
    shapes = {"linear.weight": matrix} | ({"linear.bias": matrix[0]} if config.get("bias", True) else {})
    return shapes | (
        {"residual.weight": matrix} if config.get("use_residual") and len(set(matrix)) > 1 else {}
    )


def write_embedder(folder, *modules, family="bert", **settings):
    return add_modules(write_encoder(folder, family, "Model"), *modules or (pooling(), NORMALIZE), **settings)


def write_classifier(folder, family="bert", labels=("bad", "fair", "good"), **config):
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    return write_encoder(folder, family, "ForSequenceClassification", **named, **config)


def copy_decoder(folder, name):
    shutil.copytree(featured_model(name), folder, dirs_exist_ok=True)
    edit(
        folder / "tokenizer_config.json", pad_token="<unk>", model_input_names=["input_ids", "attention_mask"]
    )
    return folder


def write_pinned_embedder(folder):
    modules = pooling("cls", "mean", include_prompt=False), dense(64, 8), NORMALIZE
    prompts = {"prompts": {"query": "the query: "}, "default_prompt_name": "query"}
    return write_embedder(folder, *modules, transformer={"max_seq_length": 32}, **prompts)


def write_pinned_ranker(folder):
    write_tiny_model(folder, "gemma2", hidden_size=16, intermediate_size=24, head_dim=8)
    edit(folder / "tokenizer_config.json", chat_template=PAIR_TEMPLATE, pad_token="<unk>")
    verdict = "LogitScore", {"true_token_id": 90, "false_token_id": 70}
    return add_modules(
        folder, verdict, transformer={**IN_MESSAGES, "max_seq_length": 48}, model_type="CrossEncoder"
    )


def planned(folder, backend="cpu", **options):
    engine = {"backend": backend, "emulate": backend == "neuron"}
    return prepare(Options(str(folder), **{**engine, **options})).config


@contextmanager
def front(folder, backend="cpu", options=None, **fields):
    """As `serve` plans it for the CPU, and then on either back end."""
    config = planned(folder, **(options or {}))
    shape = {
        "length": config.max_input_tokens,
        "max_batch_size": config.max_batch_size,
        "dtype": config.dtype,
    }
    with tempfile.TemporaryDirectory() as scratch:
        encoder = load(config.model_dir, backend, Path(scratch), task=config.task, **shape)
    with encoder_front(config, encoder, **{"max_client_batch_size": 64, **fields}) as client:
        yield client


def post(client, path, **body):
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def embedded(client, texts, **body):
    return np.array(
        [each["embedding"] for each in post(client, "/v1/embeddings", input=texts, **body)["data"]]
    )


def ranked(client, query, texts, **body):
    """The scores, in the order of the texts."""
    ranks = post(client, "/rerank", query=query, texts=texts, **body)
    return np.array([each["score"] for each in sorted(ranks, key=lambda each: each["index"])])


def predicted(client, inputs, labels, **body):
    results = post(client, "/predict", inputs=inputs, **body)
    return np.array(
        [[{each["label"]: each["score"] for each in own}[label] for label in labels] for own in results]
    )
