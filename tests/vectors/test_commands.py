"""export, verify, replicas and SageMaker's route for these tasks, and an application over three servers."""

import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from shard.backends.load import load_encoder
from shard.backends.neuron.native.encoder import NativeEncoder
from shard.checkpoint.spec import ModelSpec
from shard.tasks import CLASSIFY
from shard.verify.comparison import verify
from shard.verify.encoder import encoder_reference
from tests.artifact.pin_exports import EXPORTS
from tests.support.encoders import encoder_front
from tests.support.fronts import http_client
from tests.support.servers import NEURON_SHARD, free_port, launched, run_command, wait_for
from tests.vectors.models import (
    TEXTS,
    edit,
    embedded,
    planned,
    ranked,
    write_classifier,
    write_pinned_embedder,
)
from tests.vectors.test_parity import assert_close, cross_scores, embedder

pytestmark = pytest.mark.slow


def test_an_export_verifies_and_its_replicas_serve_sagemaker_through_the_death_of_one(tmp_path):
    folder, artifact = write_pinned_embedder(tmp_path / "model"), tmp_path / "artifact"
    expected = embedder(folder).encode(TEXTS)
    exported = run_command("export", folder, "--emulate", "--max-batch-size", 4, "--output", artifact)
    assert exported.returncode == 0, exported.stderr
    shutil.rmtree(folder)
    assert "Verdict: match." in run_command("verify", artifact, "--emulate").stdout

    variables = {
        "SM_MODEL_DIR": artifact,
        "SAGEMAKER_BIND_TO_PORT": (port := free_port()),
        "HOSTNAME": "127.0.0.1",  # a test keeps to loopback
        "NEURON_SHARD_EMULATE": 1,
        "NEURON_SHARD_REPLICAS": 2,
        "NEURON_SHARD_CACHE": tmp_path / "cache",
    }
    stop, answered = threading.Event(), []

    def ask(client):
        for _ in range(20_000):
            reply = client.post("/invocations", json={"inputs": TEXTS, "truncate": True})
            assert reply.status_code == 200, reply.text
            assert_close(reply.json(), expected)
            answered.append(1)
            if stop.wait(0.05):
                return

    with launched(*NEURON_SHARD, "serve", env=variables) as server, ThreadPoolExecutor(3) as pool:
        server.wait_for_log("Ready on")
        with http_client(f"http://127.0.0.1:{port}") as client:
            callers = [pool.submit(ask, client) for _ in range(3)]
            try:
                wait_for(lambda: len(answered) > 10, lambda: "answers")
                server.replica(0).kill()
                server.wait_for_log("Replica 0 gets no requests")
                assert [each["healthy"] for each in client.get("/ping").json()["replicas"]] == [False, True]
                server.wait_for_log("Replica 0 answers again")
                server.replica(1).kill()
                count = len(answered)
                wait_for(lambda: len(answered) > count + 10, lambda: "answers from the new replica")
            finally:
                stop.set()
                for caller in callers:
                    caller.result()
        assert "Compil" not in server.output()


@pytest.mark.parametrize("name", ["embedder-bert", "ranker-gemma2"])
def test_a_pinned_export_answers_as_its_model_does(tmp_path, name):
    [artifact] = EXPORTS.glob(f"*/{name}")
    config = planned(artifact, "neuron")
    assert config.compiled_dir == str(artifact / "compiled")
    encoder = load_encoder(config)
    assert verify(config, encoder).verdict == "match"
    for path in filter(Path.is_file, artifact.iterdir()):  # back into the folders that the library reads
        folder, _, file = path.name.partition(".")
        target = tmp_path / (f"{folder}/{file}" if folder[0].isdigit() else path.name)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    with encoder_front(config, encoder, max_client_batch_size=8) as client:
        if name == "embedder-bert":
            edit(tmp_path / "tokenizer_config.json", pad_token="[PAD]", sep_token="[SEP]")
            assert_close(embedded(client, TEXTS, truncate=True), embedder(tmp_path).encode(TEXTS))
        else:
            ours = ranked(client, "a", TEXTS, truncate=True, raw_scores=True)
            assert_close(ours, cross_scores(tmp_path, "a", TEXTS), 1e-3)


def test_the_reference_of_a_classifier_does_not_call_its_head_unexpected(tmp_path, caplog, monkeypatch):
    import transformers

    config = planned(write_classifier(tmp_path), "cpu")
    transformers.logging.get_logger()  # which sets it up
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, "transformers")
    encoder_reference(ModelSpec.read(config.model_dir, CLASSIFY), config.model_dir)
    assert "classifier" not in "".join(caplog.messages)


def test_verify_finds_texts_that_see_each_other(monkeypatch):
    config = planned(next(EXPORTS.glob("*/embedder-bert")), "neuron")
    encoder, packed = load_encoder(config), NativeEncoder._packed
    monkeypatch.setattr(
        NativeEncoder, "_packed", lambda *given: (feeds := packed(*given)) | {"starts": feeds["starts"] * 0}
    )
    assert verify(config, encoder).verdict == "mismatch"


DOCUMENTS = [
    "The ferry to the islands leaves the harbour at noon.",
    "The ferry was painted blue last spring.",
    "Refunds are paid within ten days.",
    "Our bakery sells rye bread on Fridays.",
]
QUESTION = "When does the ferry leave?"


@pytest.fixture(scope="module")
def application():
    """The addresses of an embedder, a reranker and a generator."""
    models = [
        "sentence-transformers/all-MiniLM-L12-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ]
    with ExitStack() as stack:
        servers = [
            stack.enter_context(launched(*NEURON_SHARD, "serve", each, "--port", 0)) for each in models
        ]
        yield [server.wait_until_ready().url for server in servers]


def chat_of(passage):
    return [{"role": "user", "content": f"{passage}\n\n{QUESTION}"}]


def with_openai(embedding, ranking, generating):
    from openai import OpenAI

    search, rank, chat = (
        OpenAI(base_url=url, api_key="-") for url in (f"{embedding}/v1", ranking, f"{generating}/v1")
    )
    data = search.embeddings.create(model="m", input=[QUESTION, *DOCUMENTS]).data
    asked, *stored = (each.embedding for each in data)
    found = [DOCUMENTS[at] for at in np.argsort(-np.dot(stored, asked))[:2]]
    best = found[rank.post("/rerank", body={"query": QUESTION, "texts": found}, cast_to=object)[0]["index"]]
    reply = chat.chat.completions.create(model="m", messages=chat_of(best), max_tokens=24, temperature=0)
    return found, best, reply.choices[0].message.content


def with_the_hubs_client(embedding, ranking, generating):
    from huggingface_hub import InferenceClient

    search, rank, chat = (InferenceClient(url, token="-") for url in (embedding, ranking, generating))
    scores = search.feature_extraction(DOCUMENTS, truncate=True) @ search.feature_extraction(QUESTION)[0]
    assert_close(search.sentence_similarity(QUESTION, DOCUMENTS), scores)
    found = [DOCUMENTS[at] for at in np.argsort(-scores)[:2]]
    best = max(
        found, key=lambda text: rank.text_classification({"text": QUESTION, "text_pair": text})[0].score
    )
    return (
        found,
        best,
        chat.chat_completion(chat_of(best), max_tokens=24, temperature=0).choices[0].message.content,
    )


def with_langchain(embedding, ranking, generating):
    import openai
    from langchain_core.runnables import RunnableLambda
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    place = {"base_url": f"{embedding}/v1", "api_key": "-"}
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**place).client.create(model="m", input=[[4599, 1587]])  # as it sends by default
    store = InMemoryVectorStore.from_texts(
        DOCUMENTS, OpenAIEmbeddings(**place, check_embedding_ctx_length=False)
    )
    seen = []

    def rerank(documents):
        with http_client(ranking) as client:
            found = [each.page_content for each in documents]
            seen.extend([found, found[ranked(client, QUESTION, found).argmax()]])
        return chat_of(seen[-1])

    model = ChatOpenAI(base_url=f"{generating}/v1", api_key="-", max_tokens=24, temperature=0)
    answer = (store.as_retriever(search_kwargs={"k": 2}) | RunnableLambda(rerank) | model).invoke(QUESTION)
    return *seen, answer.content


@pytest.mark.parametrize("loop", [with_openai, with_the_hubs_client, with_langchain])
def test_a_client_retrieves_reranks_and_answers(application, loop):
    found, best, answer = loop(*application)
    assert set(found) == set(DOCUMENTS[:2]) and best == DOCUMENTS[0]
    assert "noon" in answer
