"""`python -m shard.answering.verify CONFIG_JSON OUT`: compare each graph with transformers in float32."""

import math
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from shard.answering.model import EncoderModel
from shard.answering.neuron import NeuronEncoder
from shard.answering.windows import Logits, Passage, Window
from shard.backends.neuron.native.shapes import Shape
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tokenizer import FAST
from shard.config import ShardConfig
from shard.jobs.frame import run_job
from shard.logs import phase
from shard.verify.comparison import relative_error
from shard.verify.report import Difference, Failure, GraphResult, Report, tolerance

_CALLS = 2  # of each graph; the second shows whether the first has left anything behind
_CONTEXT = "The harbour was dug in 1871, and ferries now leave it for the islands every forty minutes. "


def verify(config: ShardConfig, encoder: NeuronEncoder) -> Report:
    reference = _Reference(config.model_dir)
    report = Report(
        verdict="match",
        reference="transformers",
        tolerance=tolerance(config, ModelSpec.read(config.model_dir)),
        rows_compared=0,
        first_difference=None,
        failure=None,
        graphs=[],
    )
    for shape in encoder.shapes:
        result = GraphResult(name=shape.name, status="not run", calls=0, median_ms=None, error=None)
        report.graphs.append(result)
        if report.failure is None:
            _judge(encoder, shape, reference, result, report)
    if report.first_difference or report.failure:
        report.verdict = "mismatch" if report.first_difference else "failure"
    return report


def _judge(
    encoder: NeuronEncoder, shape: Shape, reference: "_Reference", result: GraphResult, report: Report
) -> None:
    seconds, worst = [], 0.0
    for call in range(_CALLS):
        # Each row is full in one call and padded in the other.
        lengths = [
            shape.width if (row + call) % 2 else max(8, shape.width // (2 + row % 3))
            for row in range(shape.rows)
        ]
        windows = [reference.window(length) for length in lengths]
        started = time.perf_counter()
        try:
            outputs = encoder.run(shape, windows)
        except Exception as error:
            result.status = "failed"
            report.failure = Failure(graph=shape.name, message=f"{type(error).__name__}: {error}"[:1000])
            return
        seconds.append(time.perf_counter() - started)
        for row, (length, given) in enumerate(zip(lengths, outputs, strict=True)):
            expected = reference.logits(length)
            distance = max(relative_error(given[:, side], expected[:, side]) for side in (0, 1))
            worst = max(worst, distance)
            report.rows_compared += 1
            if distance > report.tolerance and report.first_difference is None:
                report.first_difference = Difference(
                    graph=shape.name,
                    other_suspects=[],
                    action=f"encoding a window of {length} tokens",
                    slot=row,
                    position=int(np.abs(given - expected).max(1).argmax()),
                    error=distance if math.isfinite(distance) else None,
                )
    result.status = "differs" if worst > report.tolerance else "matches"
    result.calls, result.median_ms = _CALLS, round(1000 * statistics.median(seconds), 3)
    result.error = worst if math.isfinite(worst) else None


class _Reference:
    """One window of each length, and what transformers computes for it."""

    def __init__(self, folder: str) -> None:
        from transformers import AutoModelForQuestionAnswering

        self._model: Any = AutoModelForQuestionAnswering.from_pretrained(folder).float().eval()
        self._tokenizer = Tokenizer.from_file(str(Path(folder, FAST)))
        self._has_types = EncoderModel.read(folder).family == "bert"
        self._known: dict[int, Logits] = {}

    def window(self, length: int) -> Window:
        return Passage(self._tokenizer, "?", _CONTEXT * (length // 10 + 1), length, 0).window(0)

    @torch.inference_mode()
    def logits(self, length: int) -> Logits:
        if length not in self._known:
            ids, types = torch.tensor(self.window(length), dtype=torch.int64)[:, None]
            output = self._model(ids, **({"token_type_ids": types} if self._has_types else {}))
            self._known[length] = torch.stack([output.start_logits[0], output.end_logits[0]], 1).numpy()
        return self._known[length]


def verify_model(config_json: str, out: str) -> None:
    config = ShardConfig.from_json(config_json)
    with phase("Loading the encoder"):
        encoder = NeuronEncoder(EncoderModel.read(config.model_dir), config)
    with phase("Running every graph"):
        Path(out).write_text(verify(config, encoder).model_dump_json())


if __name__ == "__main__":
    run_job(verify_model)
