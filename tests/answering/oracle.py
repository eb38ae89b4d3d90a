"""transformers 4's pipeline, which transformers 5 no longer has.

`python -m tests.answering.oracle`, run with transformers 4.47.1, writes recorded.json: what that pipeline
answers to the thirty questions with the real model, and with each tiny one.
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests.answering.models import FAMILIES, REAL, write_encoder
from tests.answering.questions import QUESTIONS

RECORD = Path(__file__).with_name("recorded.json")


def load_pipeline(model):
    import transformers

    if not transformers.__version__.startswith("4.47."):
        pytest.skip("needs transformers 4.47; later pipelines merge equal answers, and 5 has none")
    return transformers.pipeline("question-answering", str(model), device="cpu")


def pipeline_answers(model):
    pipeline = load_pipeline(model)
    return [pipeline(question=question, context=context, **more) for question, context, more in QUESTIONS]


def recorded(name):
    return json.loads(RECORD.read_text(encoding="utf-8"))[name]


def assert_same_answers(ours, theirs, tolerance=1e-3):
    """The same shape and spans. Scores agree to `tolerance` of their own size, since many are tiny."""
    if isinstance(theirs, list):
        assert isinstance(ours, list)
        for one, other in zip(ours, theirs, strict=True):
            assert_same_answers(one, other, tolerance)
    else:
        assert ours == {**theirs, "score": pytest.approx(theirs["score"], rel=tolerance)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        models = {REAL: REAL} | {name: write_encoder(Path(folder, name), name) for name in FAMILIES}
        lines = {name: ",\n".join(map(json.dumps, pipeline_answers(model))) for name, model in models.items()}
    RECORD.write_text("{" + ",\n".join(f'"{name}": [\n{text}\n]' for name, text in lines.items()) + "}\n")
