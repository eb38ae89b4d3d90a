"""`embed`, `classify` and `score`, and a batch of embeddings, against what the routes give one text alone."""

from contextlib import nullcontext

import numpy as np
import pytest

from neuron_shard import InputError
from tests.support.jobs import records, request, run_batch, write_lines
from tests.vectors.models import TEXTS, embedded, front, predicted, ranked, write_classifier, write_embedder

MANY = TEXTS * 11  # more than a request holds, and in no order of length


@pytest.fixture
def both(llm_before):
    """An LLM on the shard behind a front."""

    def start(client):
        config = client.server._service.config
        return llm_before(nullcontext(config.socket_path), config.tokenizer_dir, task=config.task)[0]

    return start


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, 0, 1e-5)


def test_vectors_come_in_order_and_a_refusal_names_its_text(both, tmp_path):
    with front(write_embedder(tmp_path)) as client, both(client) as llm:
        alone = np.concatenate([embedded(client, [text]) for text in TEXTS])
        assert_close([each.outputs.embedding for each in llm.embed(iter(MANY))], np.tile(alone, (11, 1)))
        assert_close(
            llm.embed("a", dimensions=4)[0].outputs.embedding, embedded(client, "a", dimensions=4)[0]
        )
        assert llm.embed([]) == []

        with_long = [*TEXTS, "a " * 999, "b"]
        for texts, index in ((with_long, len(TEXTS)), (["a", "b", ""], 2), (["a", 1.5], 1)):
            with pytest.raises(InputError, match=f"^Input {index}: "):
                llm.embed(texts)
        assert len(llm.embed(with_long, truncate=True)) == len(with_long)
        with pytest.raises(InputError, match="loaded for feature-extraction. Fix: use embed"):
            llm.generate("a")


def test_classes_come_in_the_models_order(both, tmp_path):
    labels = ["good", "bad", "fair"]
    with front(write_classifier(tmp_path / "model", labels=labels)) as client, both(client) as llm:
        outputs = [each.outputs for each in llm.classify([*TEXTS, ("a", "b c")])]
        expected = predicted(client, [*([text] for text in TEXTS), ["a", "b c"]], labels)
    assert_close([each.probs for each in outputs], expected)
    assert [(each.labels, each.label) for each in outputs] == [
        (labels, labels[at]) for at in expected.argmax(1)
    ]


def test_a_line_for_another_kind_of_model_fails_for_good(both, tmp_path, logs):
    lines = [
        request(1, "/predict", inputs="a"),
        request(2, "/rerank", query="a", texts=["b"]),
        request(3, "/embed", inputs="a"),
        request(4, "/v1/embeddings", input="a"),
    ]
    source = write_lines(tmp_path / "in", lines)
    with front(write_classifier(tmp_path / "model")) as client, both(client) as llm:
        assert run_batch(source, tmp_path / "out", "--url", client.base_url) == 3
        with pytest.raises(InputError, match="This route is for feature extraction"):
            llm.post("/embed", {"inputs": "a"})
    statuses = [each["response"]["status_code"] for each in records(tmp_path / "out").values()]
    assert statuses == [200, 424, 424, 424]
    [summary] = [line for line in logs if line.startswith("This run answered 1 lines")]
    assert "tokens" not in summary


def test_documents_are_scored_against_one_query_or_each_against_its_own(both, tmp_path):
    with front(write_classifier(tmp_path, labels=["LABEL_0"])) as client, both(client) as llm:
        expected = {query: ranked(client, query, TEXTS) for query in "ab"}
        assert_close([each.outputs.score for each in llm.score("a", MANY)], np.tile(expected["a"], 11))
        queries = [*"abbabaa"]
        paired = [expected[query][at] for at, query in enumerate(queries)]
        assert_close([each.outputs.score for each in llm.score(queries, TEXTS)], paired)
        with pytest.raises(InputError, match="2 queries and 7 documents"):
            llm.score(["a", "b"], TEXTS)


@pytest.mark.slow
def test_a_batch_of_embeddings_has_a_server_of_its_own(tmp_path):
    model = write_embedder(tmp_path / "model")
    lines = [request(n, "/v1/embeddings", input=text) for n, text in enumerate(TEXTS * 100)]
    source = write_lines(tmp_path / "in", [*lines, request("chat")])

    assert run_batch(source, tmp_path / "out", model) == 3

    *answers, refused = (each["response"] for each in records(tmp_path / "out").values())
    with front(model) as client:
        expected = np.tile(embedded(client, TEXTS), (100, 1))
    assert_close([each["body"]["data"][0]["embedding"] for each in answers], expected)
    assert "this server's task is feature extraction" in refused["body"]["error"]["message"]
