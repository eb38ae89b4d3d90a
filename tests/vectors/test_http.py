"""The bodies, replies and refusals of the routes, and how their texts share batches."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from launcher.front.core.window_batcher import WindowBatcher
from tests.answering.models import tokenizer_of
from tests.answering.questions import ALL
from tests.support.fronts import metric
from tests.support.shards import wait_until
from tests.vectors.models import (
    NORMALIZE,
    TEXTS,
    dense,
    embedded,
    front,
    pooling,
    post,
    predicted,
    ranked,
    write_classifier,
    write_embedder,
)

LABELS = ["bad", "fair", "good"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"), prompts={"query": "asked: "})


@pytest.fixture(scope="module")
def embedder(folder):
    with front(folder, served_model_name=("search",)) as client:
        yield client


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    with front(write_classifier(tmp_path_factory.mktemp("classifier"))) as client:
        yield client


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    with front(write_classifier(tmp_path_factory.mktemp("ranker"), labels=["LABEL_0"])) as client:
        yield client


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, 0, 1e-5)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_openais_reply(embedder, folder):
    reply = post(embedder, "/v1/embeddings", input=TEXTS[:2], model="text-embedding-3-small", user="u")
    tokens = sum(len(tokenizer_of(folder).encode(text)) for text in TEXTS[:2])
    assert [(each["object"], each["index"]) for each in reply.pop("data")] == [
        ("embedding", 0),
        ("embedding", 1),
    ]
    assert reply == {
        "object": "list",
        "model": "search",
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    assert [each["id"] for each in embedder.get("/v1/models").json()["data"]] == ["search"]


def test_every_route_and_form_gives_the_same_vectors(embedder):
    plain = embedded(embedder, TEXTS)
    packed = post(embedder, "/v1/embeddings", input=TEXTS, encoding_format="base64")["data"]
    assert_close([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in packed], plain)
    assert_close(embedded(embedder, TEXTS[1]), plain[1:2])
    assert_close(post(embedder, "/embed", inputs=TEXTS[1]), plain[1:2])
    for path in ("/embed", "/", "/invocations"):
        assert_close(post(embedder, path, inputs=TEXTS, parameters={}), plain)
    assert_close(post(embedder, "/invocations", input=TEXTS)["data"][3]["embedding"], plain[3])
    for path in ("/similarity", "/invocations"):
        sentences = {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}
        assert_close(post(embedder, path, inputs=sentences), plain[1:] @ plain[0])


def test_dimensions_are_cut_before_a_vector_is_normalised(embedder):
    raw = np.array(post(embedder, "/embed", inputs=TEXTS, normalize=False))
    assert abs(np.linalg.norm(raw[0]) - 1) > 0.1
    assert_close(embedded(embedder, TEXTS, dimensions=5), unit(raw[:, :5]))
    assert_close(
        post(embedder, "/embed", inputs=TEXTS, parameters={"dimensions": 5, "normalize": False}), raw[:, :5]
    )


@pytest.mark.parametrize("normalises", [True, False])
def test_openais_route_normalises_as_the_files_say_and_teis_always(tmp_path, normalises):
    with front(write_embedder(tmp_path, pooling(), *[NORMALIZE] * normalises)) as client:
        assert np.allclose(np.linalg.norm(embedded(client, TEXTS), axis=1), 1) == normalises
        assert_close(np.linalg.norm(post(client, "/embed", inputs=TEXTS), axis=1), 1)


def test_a_text_is_cut_only_where_the_request_asks(embedder):
    long = "a b c d " * 60
    for asked in ({"truncate": True}, {"truncate_prompt_tokens": -1}, {"truncate_prompt_tokens": 200}):
        assert_close(embedded(embedder, long, **asked), embedded(embedder, long[: 2 * 198]))
    left = embedded(embedder, long, truncate_prompt_tokens=5, truncation_direction="Left")
    assert_close(left, embedded(embedder, "b c d"))


def test_token_ids_are_taken_where_the_operator_allows_them(embedder, folder):
    ids = [tokenizer_of(folder).encode(text).ids for text in (*TEXTS[:2], ALL)]
    with front(folder, allow_token_ids=True) as client:
        assert_close(
            embedded(client, ids, truncate=True), embedded(embedder, [*TEXTS[:2], ALL], truncate=True)
        )
        assert_close(post(client, "/embed", inputs=ids[1]), embedded(embedder, TEXTS[1]))
        assert "no embedding for 99999" in client.post("/embed", json={"inputs": [2, 99999]}).text
        assert "before token ids" in client.post("/embed", json={"inputs": [2], "prompt_name": "query"}).text
        assert client.post("/embed", json={"inputs": [[2], []]}).status_code == 400


def test_reranking_puts_the_best_first(ranker):
    ranks = post(ranker, "/rerank", query="Where?", texts=TEXTS, return_text=True)
    scores = [each["score"] for each in ranks]
    assert scores == sorted(scores, reverse=True) and len(set(scores)) == len(TEXTS)
    assert all(each["text"] == TEXTS[each["index"]] for each in ranks)
    raw = ranked(ranker, "Where?", TEXTS, raw_scores=True)
    assert_close(ranked(ranker, "Where?", TEXTS), 1 / (1 + np.exp(-raw)))
    assert_close(
        predicted(ranker, [["Where?", text] for text in TEXTS], ["LABEL_0"], raw_scores=True)[:, 0], raw
    )
    assert [set(each) for each in post(ranker, "/invocations", query="a", texts=["b"])] == [
        {"index", "score"}
    ]


def test_one_side_of_a_pair_may_be_empty_as_in_tei(ranker):
    for pair in (["", "a"], ["a", ""]):
        assert_close(ranked(ranker, pair[0], pair[1:]), predicted(ranker, [pair], ["LABEL_0"])[0])


def test_predictions_have_the_shape_that_each_client_expects(classifier):
    def shape(path, **body):
        return np.array(post(classifier, path, **body)).shape

    assert shape("/predict", inputs="a") == shape("/predict", inputs=["a"]) == (3,)
    assert shape("/predict", inputs=["a", "b"]) == shape("/", inputs={"text": "a", "text_pair": "b"}) == (3,)
    assert shape("/predict", inputs=[["a"], ["a", "b"]]) == (2, 3)
    assert shape("/", inputs="a", parameters={}) == (1, 3)
    assert shape("/invocations", inputs="a", parameters={"top_k": 2}) == (2,)
    assert shape("/invocations", inputs=["a", "b"], parameters={"top_k": 1}) == (2, 1)
    scores = [each["score"] for each in post(classifier, "/predict", inputs="a")]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    ("problem", "function"),
    [
        (None, lambda raw: np.exp(raw) / np.exp(raw).sum()),
        ("multi_label_classification", lambda raw: 1 / (1 + np.exp(-raw))),
        ("regression", lambda raw: raw),
    ],
)
def test_scores_suit_what_the_model_was_trained_for(tmp_path, problem, function):
    with front(write_classifier(tmp_path, problem_type=problem)) as client:
        raw = predicted(client, [["a"]], LABELS, raw_scores=True)
        assert_close(predicted(client, [["a"]], LABELS), function(raw))
        assert_close(predicted(client, [["a"]], LABELS, function_to_apply="none"), raw)


@pytest.mark.parametrize(
    ("server", "path", "body", "status", "words"),
    [
        ("embedder", "/v1/embeddings", {"input": [[9906, 1917]]}, 422, "check_embedding_ctx_length=False"),
        ("embedder", "/embed", {"inputs": [5, 6]}, 422, "--allow-token-ids"),
        ("embedder", "/embed", {"inputs": []}, 400, "`inputs` cannot be empty"),
        ("embedder", "/v1/embeddings", {"input": ["a", ""]}, 400, "`input` cannot be empty"),
        (
            "embedder",
            "/embed",
            {"inputs": ["a", "a " * 199]},
            422,
            "at most 200 tokens. Given: 201 (at index 1)",
        ),
        ("embedder", "/embed", {"inputs": ["a"] * 65}, 422, "batch size 65 > maximum allowed batch size 64"),
        ("embedder", "/embed", {"inputs": ["a", 5]}, 422, "`inputs."),
        ("embedder", "/embed", {"inputs": "a", "dimensions": 33}, 422, "at most 32"),
        ("embedder", "/embed", {"inputs": "a", "dimensions": 0}, 422, "`dimensions`"),
        ("embedder", "/embed", {"inputs": "a", "prompt_name": "passage"}, 422, "choose one of `query`"),
        ("embedder", "/embed", {"inputs": "a", "prompt_name": "query", "prompt": ""}, 422, "leave one out"),
        ("embedder", "/embed", {"inputs": "a", "normalise": False}, 422, "did you mean `normalize`"),
        (
            "embedder",
            "/",
            {"inputs": "a", "parameters": {"max_new_tokens": 3}},
            422,
            "`max_new_tokens` is not",
        ),
        ("embedder", "/", {"inputs": "a", "truncate": True, "parameters": {"truncate": False}}, 422, "twice"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 201}, 422, "from 1 to 200"),
        ("embedder", "/v1/embeddings", {"input": "a b", "truncate_prompt_tokens": 2}, 422, "no room"),
        ("embedder", "/rerank", {"query": "a", "texts": ["b"]}, 424, "is for text ranking"),
        ("embedder", "/predict", {"inputs": "a"}, 424, "task is feature extraction"),
        ("embedder", "/v1/chat/completions", {}, 404, "is for text generation"),
        ("ranker", "/embed", {"inputs": "a"}, 424, '\\"texts\\"'),
        ("ranker", "/rerank", {"query": "a", "texts": []}, 400, "`texts` cannot be empty"),
        ("ranker", "/rerank", {"query": "", "texts": ["a", ""]}, 400, "`texts` cannot be empty"),
        ("ranker", "/rerank", {"query": "a", "documents": ["a"]}, 422, "use `texts`"),
        ("ranker", "/rerank", {"query": "a" * 130_000, "texts": ["a"] * 64}, 422, "8000000 characters"),
        ("classifier", "/rerank", {"query": "a", "texts": ["b"]}, 424, "model is not a re-ranker model"),
        ("classifier", "/predict", {"inputs": ["a", "b", "c"]}, 422, "a list of its own"),
        ("classifier", "/predict", {"inputs": [[]]}, 422, "this has 0"),
        (
            "classifier",
            "/",
            {"inputs": "a", "raw_scores": True, "function_to_apply": "softmax"},
            422,
            "contradict",
        ),
    ],
)
def test_a_refusal_names_its_cause(request, server, path, body, status, words):
    reply = request.getfixturevalue(server).post(path, json=body)
    assert reply.status_code == status and words in reply.text, reply.text


def test_a_pair_that_the_model_cannot_read_never_reaches_a_shared_batch(tmp_path):
    with front(write_classifier(tmp_path, type_vocab_size=1)) as client:
        client.encoder.batches.clear()
        reply = client.post("/predict", json={"inputs": [["a"], ["a", "b"]]})
        assert reply.status_code == 422 and "second text of a pair (at index 1)" in reply.text
        assert not client.encoder.batches
        assert len(post(client, "/predict", inputs="a")) == len(LABELS)


def test_info_and_the_description_of_the_api(embedder, classifier):
    info = embedder.get("/info").json()
    assert info["model_type"] == {"embedding": {"pooling": "mean", "dimensions": 32}}
    assert (info["max_input_length"], info["prompts"]) == (200, ["query"])
    assert list(classifier.get("/info").json()["model_type"]["classifier"]["label2id"]) == LABELS
    assert "/v1/embeddings" in embedder.get("/api-doc/openapi.json").json()["paths"]
    assert "/predict" in classifier.get("/api-doc/openapi.json").json()["paths"]


def test_the_texts_of_all_callers_share_a_batch(embedder):
    expected, gate = embedded(embedder, TEXTS), embedder.encoder
    gate.open.clear()
    gate.batches.clear()
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        replies = [pool.submit(embedded, embedder, TEXTS[0])]
        wait_until(lambda: gate.batches)
        replies += [pool.submit(embedded, embedder, text) for text in TEXTS[1:]]
        wait_until(lambda: metric(embedder, "tgi_queue_size") == len(TEXTS) - 1)
        gate.open.set()
    assert_close(np.concatenate([each.result() for each in replies]), expected)
    assert gate.batches == [1, len(TEXTS) - 1]


def test_an_indexing_job_leaves_room_for_other_requests(tmp_path):
    folder, counts = write_embedder(tmp_path, pooling(), dense(32, 1024)), [1000, 1000, 1000, 8]
    with front(folder, max_client_batch_size=1000) as client, ThreadPoolExecutor(len(counts)) as pool:
        client.encoder.open.clear()
        replies = []
        for count in counts:
            body = {"input": ["a"] * count, "encoding_format": "base64"}
            replies.append(pool.submit(post, client, "/v1/embeddings", **body))
            held = sum(counts[: len(replies)]) - 128
            wait_until(lambda held=held: replies[-1].done() or metric(client, "tgi_queue_size") == held)
        client.encoder.open.set()
        assert [len(each.result()["data"]) for each in replies] == counts


def test_calls_keep_to_their_tokens_and_may_end_in_any_order():
    calls = []

    async def encode(windows):
        calls.append([window.shape[1] for window in windows])
        for _ in range(9 if len(calls) == 1 else 1):
            await asyncio.sleep(0)
        return [window.shape[1] for window in windows]

    lengths = [6, 3, 2, 12, 1]
    batcher = WindowBatcher(encode, 8, most_tokens=10, calls=2)
    assert asyncio.run(batcher.encode((np.zeros((2, each)) for each in lengths), 5)) == lengths
    assert calls == [[6, 3], [2], [12], [1]]
    assert (batcher.waiting, batcher.running) == (0, 0)
