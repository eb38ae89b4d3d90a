import functools

import pytest

from tests.answering.models import write_encoder


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """`tiny_encoder(family, **config)` is the folder of a random model. It is shared: copy it to edit it."""
    return functools.cache(
        lambda family="bert", **config: write_encoder(tmp_path_factory.mktemp(family), family, **config)
    )
