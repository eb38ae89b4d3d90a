import numpy as np
import pytest

from shard.config import ShardConfig
from shard.verify import streamed
from shard.verify.reference import Place, expected_logits
from tests.support.models import FEATURED, featured_model, oracle


@pytest.mark.parametrize("name", [*FEATURED, "gemma3"])
def test_the_reference_agrees_with_transformers(name, monkeypatch):
    for limit in ("_QUERIES_AT_ONCE", "_TOKENS_AT_ONCE", "_OUTPUTS_AT_ONCE"):
        monkeypatch.setattr(streamed, limit, 17)
    folder = featured_model(name)
    long, short = tuple(range(5, 205, 5)), tuple(range(90, 60, -3))
    places = [(long, 39), (short, 0), (long, 20), (short, 7)]
    rows = expected_logits(ShardConfig(str(folder)), [Place(*each) for each in places])
    for (text, position), row in zip(places, rows, strict=True):
        np.testing.assert_allclose(row, oracle(folder).logits(text)[position], atol=2e-4)
