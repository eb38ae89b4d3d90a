import math

import pytest

from tests.support import neuron


@pytest.fixture(params=neuron.LIBRARIES)
def library(request):
    """The name of the library, which `import transformers_neuronx` gives during the test."""
    with neuron.using(request.param):
        yield request.param


@pytest.fixture
def model_with_a_nan_token(tiny_model, tmp_path):
    """`make(family)` is a model whose token 7 puts NaN in the cache, as an overflow in float16 does."""

    def spoil(weights):
        (name,) = (name for name in weights if name.endswith(("embed_tokens.weight", "wte.weight")))
        weights[name][7] = math.nan

    def make(family):
        return neuron.edited_copy(
            tiny_model(family, tie_word_embeddings=False), tmp_path / "nan", None, spoil
        )

    return make
