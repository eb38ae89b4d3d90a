"""Vectors and scores through the front, against sentence-transformers and transformers."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from inspect import signature

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from launcher.front.vectors.texts import Reading, TextReader
from shard.backends.cpu import encoder as cpu_encoder
from shard.backends.neuron.native.shapes import assign, plan_encoder_shapes
from shard.checkpoint.sentence_files import SentenceFiles
from tests.answering.models import _byte_pairs, _word_pieces, settings
from tests.answering.questions import ALL, HARBOUR
from tests.support.models import real_model
from tests.vectors.models import (
    IN_MESSAGES,
    NORMALIZE,
    PAIR_TEMPLATE,
    TEXTS,
    add_modules,
    copy_decoder,
    dense,
    edit,
    embedded,
    front,
    pooling,
    post,
    predicted,
    ranked,
    write_classifier,
    write_embedder,
)

pytestmark = pytest.mark.slow
both_backends = pytest.mark.parametrize("backend", ["cpu", "neuron"])
ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def embedder(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").float()


def cross_scores(folder, query, texts, **options):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu").float()
    return model.predict(
        [(query, text) for text in texts], batch_size=1, activation_fn=torch.nn.Identity(), **options
    )


@torch.inference_mode()
def logits(folder, inputs, loader="AutoModelForSequenceClassification"):
    import transformers

    model = getattr(transformers, loader).from_pretrained(folder).float().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    wanted = ["input_ids", *["token_type_ids"] * (model.config.model_type == "bert")]
    given = (tokenizer(*each, return_tensors="pt", return_token_type_ids=True) for each in inputs)
    return [model(**{key: each[key] for key in wanted}).logits[0].numpy() for each in given]


def assert_close(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours, theirs, 0, tolerance)


@both_backends
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_embeds_with_every_pooling_and_layer(tmp_path, backend, family):
    from sentence_transformers.sentence_transformer.modules import Dense

    residual = {"use_residual": True} if "use_residual" in signature(Dense).parameters else {}
    layers = [
        dense(192, 24, **residual),
        ("LayerNorm", {"dimension": 24}),
        NORMALIZE,
        ("Dropout", {"dropout": 0.5}),
        dense(24, 24, "activation.GELU", bias=False, **residual),
        dense(24, 16, "linear.Identity"),
    ]
    folder = write_embedder(tmp_path, pooling(*MODES), *layers, family=family)
    with front(folder, backend) as client:
        assert_close(embedded(client, TEXTS), embedder(folder).encode(TEXTS))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_length_and_case_come_from_the_files(tmp_path, include_prompt):
    folder = write_embedder(
        tmp_path,
        pooling(*MODES, include_prompt=include_prompt),
        NORMALIZE,
        transformer={"max_seq_length": 24, "do_lower_case": True},
        prompts={"query": "What is asked: ", "document": "the text: "},
        default_prompt_name="document",
    )
    model = embedder(folder)
    with front(folder) as client:
        for asked in ({}, {"prompt_name": "query"}, {"prompt": "Find "}, {"prompt": ""}):
            assert_close(embedded(client, TEXTS, truncate=True, **asked), model.encode(TEXTS, **asked))


def test_a_model_as_the_installed_library_saves_it(tmp_path):
    model = embedder(write_embedder(tmp_path / "old", pooling("cls"), dense(32, 20), NORMALIZE))
    model.max_seq_length, model.truncate_dim = 30, 12
    model.save(str(tmp_path / "new"), safe_serialization=False)
    with front(tmp_path / "new") as client:
        ours = post(client, "/embed", inputs=TEXTS, truncate=True)
    assert_close(ours, model.encode(TEXTS, normalize_embeddings=True))


@both_backends
@pytest.mark.parametrize(
    "name", ["qwen3", "llama", "qwen2", "gemma2", "gemma3_text", "phi4", "granite", "smollm3"]
)
def test_a_decoder_embeds(tmp_path, backend, name, monkeypatch):
    monkeypatch.setattr(cpu_encoder, "_STRETCH_TOKENS", 16)
    monkeypatch.setattr(cpu_encoder, "PASS_TOKENS", 100)
    folder = copy_decoder(tmp_path, name)
    add_modules(folder, pooling("lasttoken", "mean", size=48), transformer={"max_seq_length": 128})
    model = embedder(folder)
    model[0].auto_model.config._attn_implementation = "eager"  # the other one leaves out Gemma's cap
    with front(folder, backend) as client:
        assert_close(embedded(client, TEXTS, truncate=True), model.encode(TEXTS, batch_size=1), 2e-4)


def test_a_decoder_saved_without_its_head_or_prefix_embeds(tmp_path):
    """Qwen3-Embedding is, although its config names the class that generates."""
    folder = add_modules(copy_decoder(tmp_path, "qwen3"), pooling("lasttoken", size=48))
    edit(folder / "sentence_bert_config.json", max_seq_length=64)
    edit(folder / "config.json", tie_word_embeddings=False)
    expected, path = embedder(folder).encode(TEXTS, batch_size=1), folder / "model.safetensors"
    stored = {name: each.clone() for name, each in load_file(path).items() if name.startswith("model.")}
    save_file({name.removeprefix("model."): each for name, each in stored.items()}, path)
    with front(folder) as client:
        assert_close(embedded(client, TEXTS, truncate=True), expected)


def test_an_embedder_that_reads_through_its_template(tmp_path):
    folder = copy_decoder(tmp_path, "llama")
    edit(folder / "tokenizer_config.json", chat_template=PAIR_TEMPLATE)
    form = {"method": "forward", "method_output_name": "last_hidden_state"}
    transformer = {
        "modality_config": {"text": form, "message": {**form, "format": "flat"}},
        "module_output_name": "token_embeddings",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        "max_seq_length": 64,
    }
    add_modules(folder, pooling("lasttoken", size=48), transformer=transformer, prompts={"query": "Find"})
    with front(folder) as client:
        ours = embedded(client, TEXTS, prompt_name="query", truncate=True)
    assert_close(ours, embedder(folder).encode(TEXTS, prompt_name="query", batch_size=1))


@both_backends
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_classifies_texts_and_pairs(tmp_path, backend, family):
    folder, inputs = write_classifier(tmp_path, family), [*zip(TEXTS), *itertools.pairwise(TEXTS)]
    with front(folder, backend) as client:
        assert_close(
            predicted(client, inputs, ["bad", "fair", "good"], raw_scores=True), logits(folder, inputs)
        )


@both_backends
def test_a_decoder_classifies_by_its_last_token_that_is_no_padding(tmp_path, backend):
    from transformers import AutoModelForSequenceClassification

    folder = copy_decoder(tmp_path, "llama")
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=2).save_pretrained(folder)
    inputs = [*zip(TEXTS), ("ends with</s>",)]
    with front(folder, backend) as client:
        assert_close(
            predicted(client, inputs, ["LABEL_0", "LABEL_1"], raw_scores=True), logits(folder, inputs)
        )


@both_backends
@pytest.mark.parametrize(("name", "no"), [("qwen2", 70), ("gemma2", 70), ("granite", None)])
def test_a_language_model_ranks_by_two_logits(tmp_path, backend, name, no):
    folder = copy_decoder(tmp_path, name)
    edit(folder / "tokenizer_config.json", chat_template=PAIR_TEMPLATE)
    edit(folder / "config.json", attn_logit_softcapping=None)
    transformer = {**IN_MESSAGES, "max_seq_length": 80}
    verdict = "LogitScore", {"true_token_id": 90, "false_token_id": no}
    add_modules(folder, verdict, transformer=transformer, model_type="CrossEncoder")
    with front(folder, backend) as client:
        ours = ranked(client, "Where?", TEXTS, raw_scores=True, truncate=True, prompt="Judge")
    assert_close(ours, cross_scores(folder, "Where?", TEXTS, prompt="Judge"), 2e-4)


def test_qwens_first_rerankers_get_the_prompt_of_their_model_card(tmp_path):
    from tokenizers import Tokenizer

    folder = copy_decoder(tmp_path, "qwen3")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = {tokenizer.id_to_token(300): "yes", tokenizer.id_to_token(301): "no"}
    vocabulary = {words.get(token, token): id for token, id in tokenizer.get_vocab().items()}
    edit(
        folder / "tokenizer.json",
        model={"type": "BPE", "vocab": vocabulary, "merges": []},
        post_processor=None,
    )
    edit(
        folder / "tokenizer_config.json",
        chat_template="{{ messages | selectattr('role', 'eq', 'user') | list }}",
    )
    edit(folder / "config.json", max_position_embeddings=512)
    card = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: {}\n<Query>: Where?\n<Document>: {}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    with front(folder, options={"task": "text-ranking"}) as client:
        for asked, instruction in (({}, usual), ({"prompt": "Find ports"}, "Find ports")):
            rows = logits(
                folder, [[card.format(instruction, text)] for text in TEXTS[:3]], "AutoModelForCausalLM"
            )
            expected = [torch.tensor(row[-1, [301, 300]]).softmax(0)[1] for row in rows]
            assert_close(ranked(client, "Where?", TEXTS[:3], **asked), expected)


@given(
    st.integers(0, 12), st.integers(0, 12), st.integers(6, 20), st.booleans(), st.booleans(), st.booleans()
)
def test_texts_are_cut_as_the_tokenizer_cuts_them(first, second, kept, is_pair, on_the_left, is_bert):
    tokenizer = (_word_pieces if is_bert else _byte_pairs)()
    texts = (" ".join("abcdefghijklm"[:first]), " ".join("nopqrstuvwxyz"[:second]))[: 1 + is_pair]
    reader = TextReader(tokenizer, SentenceFiles(), None, 64, 9999, 0)
    [window] = reader.windows([texts], Reading("", kept, on_the_left))
    tokenizer.enable_truncation(kept, direction="left" if on_the_left else "right")
    expected = tokenizer.encode(*texts)
    assert window.tolist() == [expected.ids, expected.type_ids]


@given(st.lists(st.integers(1, 600), min_size=1, max_size=60))
def test_every_text_gets_one_place_in_a_row_that_holds_it(lengths):
    shapes = plan_encoder_shapes(settings("", length=600, task="feature-extraction", max_batch_size=128))
    calls = list(assign(lengths, shapes, packs=True))
    assert sorted(number for _, rows in calls for row in rows for number in row) == list(range(len(lengths)))
    for shape, rows in calls:
        assert len(rows) <= shape.rows
        assert all(sum(lengths[number] for number in row) <= shape.width for row in rows)


def test_short_texts_share_rows():
    shapes = plan_encoder_shapes(settings("", length=512, task="feature-extraction", max_batch_size=128))
    assert [(shape.rows, shape.width) for shape, _ in assign([16] * 64, shapes, packs=True)] == [(8, 128)]
    assert [(shape.rows, shape.width) for shape, _ in assign([400, *[16] * 7], shapes, packs=True)] == [
        (1, 512)
    ]


REAL_TEXTS = ["Yes.", HARBOUR[:300], "An awful, tedious film", "東京 café 🙂", ALL[:2500], "When was it dug?"]


def together_and_alone(ask):
    """Each text in a request of its own, sent at once, has the values that it has in one for all."""
    together = ask(REAL_TEXTS)
    with ThreadPoolExecutor(len(REAL_TEXTS)) as pool:
        assert_close(np.concatenate(list(pool.map(lambda text: ask([text]), REAL_TEXTS))), together)
    return together


@both_backends
def test_minilm_embeds_as_sentence_transformers_does(backend):
    name = "sentence-transformers/all-MiniLM-L12-v2"
    with front(name, backend) as client:
        ours = together_and_alone(lambda texts: embedded(client, texts, truncate=True))
    assert_close(ours, embedder(name).encode(REAL_TEXTS), 1e-5)


@both_backends
def test_the_cross_encoder_ranks_as_sentence_transformers_does(backend):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "When was the harbour dug?"
    with front(name, backend) as client:
        ours = together_and_alone(lambda texts: ranked(client, query, texts, raw_scores=True, truncate=True))
    assert_close(ours, cross_scores(name, query, REAL_TEXTS))


@both_backends
def test_distilbert_classifies_as_transformers_does(backend):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def ask(texts):
        return predicted(client, [[text[:400]] for text in texts], ["NEGATIVE", "POSITIVE"], raw_scores=True)

    with front(name, backend, {"max_input_tokens": 128}) as client:
        ours = together_and_alone(ask)
    assert_close(ours, logits(real_model(name), [[text[:400]] for text in REAL_TEXTS]))
