import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from shard.backends.base import Span
from tests.support import neuron
from tests.support.models import GPT2, SMOLLM2, Oracle, real_model

pytestmark = pytest.mark.slow

# step -> slot, prompt. The last takes the slot of the first, which is cancelled.
ARRIVALS = {
    0: (1, "The capital of France is"),
    1: (0, "Hi"),
    3: (1, "import numpy as np\n\ndef softmax(x):\n"),
}


@pytest.mark.parametrize(("model_id", "cores"), [(SMOLLM2, 1), (SMOLLM2, 2), (GPT2, 2)])
def test_the_emulator_gives_the_tokens_and_logprobs_of_transformers(model_id, cores):
    neuron.library_path("emulated")  # skip before downloading
    folder = real_model(model_id)
    encode = Tokenizer.from_file(str(folder / "tokenizer.json")).encode
    shape = {"max_batch_size": 2, "max_input_tokens": 16, "max_total_tokens": 24}
    backend = neuron.load("emulated", folder, num_cores=cores, **shape)
    histories, seen = {}, []
    for step in range(6):
        if step in ARRIVALS:
            slot, prompt = ARRIVALS[step]
            backend.release(slot)
            spans, run = [Span(slot, 0, encode(prompt).ids)], backend.prefill
        else:
            spans = [Span(slot, len(tokens) - 1, tokens[-1:]) for slot, tokens in histories.items()]
            run = backend.decode
        for (slot, start, tokens), logits in zip(spans, run(spans), strict=True):
            fed = [*histories.get(slot, [])[:start], *tokens]
            seen.append((fed, torch.tensor(logits).log_softmax(-1).numpy()))
            histories[slot] = [*fed, int(logits.argmax())]
    del backend, run

    reference = Oracle(folder)
    for fed, logprobs in seen:
        expected = reference.logprobs(fed)[-1]
        assert logprobs.argmax() == expected.argmax()
        np.testing.assert_allclose(logprobs, expected, rtol=0, atol=1e-3)
