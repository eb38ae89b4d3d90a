"""One run of a job: every line that has no answer yet goes to a service, and each answer to the output."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from loguru import logger

from launcher.batch.input_file import BadLine, InputFile, Line
from launcher.batch.output_file import OutputFile
from launcher.client.dispatch import Call, Dispatcher
from launcher.client.service import Response
from shard.system.progress import Progress
from shard.types import PLACEHOLDER_MODELS

_UNANSWERED_SHOWN = 5


@dataclass
class Tally:
    """Of this run alone."""

    answered: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0
    unanswered: int = 0
    misnamed: int = 0  # lines whose `model` is not the one that answered

    def add(self, line: Line, response: Response) -> None:
        self.answered += 1
        reply = response.value if isinstance(response.value, dict) else {}
        usage = reply["usage"] if isinstance(reply.get("usage"), dict) else {}
        self.prompt_tokens += _count(usage, "prompt_tokens", "input_tokens")
        self.completion_tokens += _count(usage, "completion_tokens", "output_tokens")
        asked = line.model if isinstance(line.model, str) and line.model not in PLACEHOLDER_MODELS else None
        if asked and reply.get("model", asked) != asked:
            self.misnamed += 1
            if self.misnamed == 1:
                logger.warning(
                    f"Line {line.number} names another model than {reply['model']}, which answers it and "
                    "any others like it. Each answer's `model` says so"
                )

    def __str__(self) -> str:
        tokens = f": {self.prompt_tokens:,} tokens read" if self.prompt_tokens else ""  # not all routes count
        if self.completion_tokens:
            tokens += (
                f", {self.completion_tokens:,} written at {self.completion_tokens / self.seconds:,.0f}/s"
            )
        return f"This run answered {self.answered:,} lines at {self.answered / self.seconds:,.2f}/s{tokens}"


def run_job(source: InputFile, output: OutputFile, dispatcher: Dispatcher) -> Tally:
    output.begin(dispatcher.wait(dispatcher.pacer.identity()))
    tally, started = Tally(), time.monotonic()

    def calls(progress: Progress) -> Iterator[Call[Line]]:
        for line in source.pending(output.done):
            if isinstance(line, BadLine):
                output.add_bad(line)
                progress.advance()
            else:
                yield Call(line, line.path, line.body)

    with (
        Progress("Answering", source.count, "lines", done=output.count) as progress,
        closing(dispatcher.outcomes(calls(progress))) as outcomes,
    ):
        for line, outcome in outcomes:
            if isinstance(outcome, Response):
                output.add(line, outcome)
                progress.advance()
                if outcome.status == 200:
                    tally.add(line, outcome)
            else:
                tally.unanswered += 1
                if tally.unanswered <= _UNANSWERED_SHOWN:
                    logger.warning(f"Line {line.number} is left for the next run, after {outcome}")
    output.sync()
    tally.seconds = time.monotonic() - started
    return tally


def _count(usage: dict[str, object], *keys: str) -> int:
    return next((count for key in keys if isinstance(count := usage.get(key), int)), 0)
