"""lm-eval scores a multiple-choice task through us as it does through transformers."""

import json

import pytest

from tests.support import native
from tests.support.fronts import running_front
from tests.support.shards import running_shard

pytestmark = pytest.mark.slow

SHAPE = {"max_input_tokens": 48, "max_total_tokens": 64}
QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "the sea", "a router"], "answer": 0},
    {"question": "Paris lies on the", "choices": ["shard", "Seine", "東京"], "answer": 1},
    {"question": "Once upon a", "choices": ["little model", "truth", "time"], "answer": 2},
]


@pytest.fixture(scope="module")
def evaluate(run_tool, tmp_path_factory):
    """Gives each choice's log-likelihood, and whether greedy decoding would have written it."""
    tasks = tmp_path_factory.mktemp("tasks")
    (tasks / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tasks / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tasks / "quiz.yaml").write_text(json.dumps(task))

    def scores(model, arguments):
        output = tmp_path_factory.mktemp("results")
        options = ["--tasks", tasks / "quiz.yaml", "--device", "cpu", "--batch_size", 3, "--log_samples"]
        arguments += ",add_bos_token=True"
        run_tool("lm_eval", "--model", model, "--model_args", arguments, *options, "--output_path", output)
        [samples] = output.rglob("samples_*.jsonl")
        lines = samples.read_text().splitlines()
        return [
            (float(score), greedy) for line in lines for score, greedy in json.loads(line)["filtered_resps"]
        ]

    return scores


@pytest.fixture(scope="module")
def expected(evaluate, tiny_model):
    return evaluate("hf", f"pretrained={tiny_model()},dtype=float32")


@pytest.mark.parametrize("engine", ["cpu", "native"])
def test_the_log_likelihoods_are_those_of_transformers(evaluate, expected, tiny_model, engine):
    model = tiny_model()
    if engine == "cpu":
        shard = running_shard(model, **SHAPE)
    else:
        shard = running_shard(model, lambda _: native.load(model, **native.FEWEST_GRAPHS, **SHAPE), **SHAPE)
    with shard as socket_path, running_front(socket_path, model) as client:
        url = client.base_url.join("/v1/completions")
        scores = evaluate("local-completions", f"model={model},base_url={url},tokenizer_backend=huggingface")
    assert len(scores) == 9
    assert [score for score, _ in scores] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in scores] == [greedy for _, greedy in expected]
