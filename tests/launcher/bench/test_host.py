import json

import numpy as np
import pytest

from launcher.bench.host import write_model
from launcher.bench.workload import Workload
from shard.backends.timed import realistic_logits
from shard.text import Vocabulary
from tests.support.servers import run_command


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "least_ms", "most_ms"), [("library", 4, 4), ("native", 4.15, 4.3)])
def test_host_figures_add_up_and_say_that_the_device_is_simulated(engine, least_ms, most_ms):
    flags = "--batch-size 3 --lookahead true --sampling greedy,flat --steps 5 --step-ms 4 --vocab-size 2000"
    done = run_command("bench", "host", *flags.split(), "--neuron-engine", engine, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["device"]["simulated"]
    assert report["device"]["engine"] == engine
    assert "simulated" in report["note"]
    rows = report["results"]
    assert [(row["sampling"], row["batch_size"], row["steps"]) for row in rows] == [
        ("greedy", 3, 5),
        ("flat", 3, 5),
    ]
    for row in rows:
        device_ms = row["step_ms"] - row["host_ms"]  # the native engine's has the cost model's head too
        assert least_ms <= round(device_ms, 6) <= most_ms
        assert row["device_busy"] == pytest.approx(device_ms / row["step_ms"])
        assert row["engine_ms"] > 0


@pytest.mark.parametrize("vocab_size", [49_152, 128_256])
def test_the_stand_ins_logits_are_as_peaked_as_a_chat_models(vocab_size):
    weights = np.exp(realistic_logits(64, vocab_size, np.random.default_rng(0)).astype(float) / 0.7)
    best = weights.max(axis=1) / weights.sum(axis=1)
    assert 0.75 < np.median(best) < 0.95
    assert best.min() < 0.6


def test_the_made_up_tokenizer_has_the_size_asked_for(tmp_path):
    write_model(tmp_path, 5000)
    vocabulary, text = Vocabulary.load(tmp_path), Workload(30).request(1).inputs
    assert vocabulary.tokenizer.get_vocab_size() == 5000
    assert len(vocabulary.encode(text)) == 30
    assert vocabulary.decode(vocabulary.encode(text)).strip() == text
