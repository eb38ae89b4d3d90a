"""Reads the router's JSON log, leaving out whatever a client wrote or the model generated."""

import json
import re

# Routine remarks that the router makes as warnings, on files that we have staged ourselves.
_ROUTINE = (
    "Tokenizer_config ",
    "Using config ",
    "Could not parse config",
    "no pipeline tag found",
    "`--max-batch-total-tokens` is deprecated",
    "Inferred max batch total tokens",
    "Entry response channel error",  # a client hung up
)
_HOLDS_GENERATED_TEXT = ("Current text ",)
_TIMINGS = ("total_time", "queue_time", "inference_time", "time_per_token")
_BATCHING_PANIC = re.compile(r"panicked at .*(backends/v\d/src/(backend|queue)|router/src/(infer|queue))\.rs")


class RouterLog:
    def __init__(self) -> None:
        # After a panic in its batching task the router stays up and healthy, and every request hangs.
        self.fatal_panic: str | None = None

    def parse(self, line: str) -> tuple[str, str] | None:
        if _BATCHING_PANIC.search(line):
            self.fatal_panic = line.rstrip(":")
        if line.startswith("Error: ") or " panicked at " in line:
            return "ERROR", line
        try:
            entry = json.loads(line)
            level, message = str(entry["level"]), str(entry.get("message") or entry.get("error", ""))
        except (ValueError, TypeError, KeyError):
            # A piece of an over-long JSON line would show a request's parameters.
            return ("DEBUG", "") if line.startswith("{") or '":' in line or '\\"' in line else None
        if message.startswith(_HOLDS_GENERATED_TEXT):
            return "DEBUG", ""
        if message.startswith(_ROUTINE):
            return "DEBUG", message
        span = entry.get("span") or {}
        timings = [f"{name}={span[name]}" for name in _TIMINGS if name in span]
        if timings:
            message = f"{span.get('name')}: {message} ({', '.join(timings)})"
        return "WARNING" if level == "WARN" else level, message
