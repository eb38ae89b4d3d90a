"""Reads the router's JSON log, leaving out whatever a client wrote or the model generated."""

import json
import re

# Routine remarks that the router makes as warnings, mostly on files that we have staged ourselves.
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
_PANIC = re.compile(r"thread '[^']*'( \(\d+\))? panicked at (?P<place>.*)")
# The batching task and the tokenizer's workers, which the router never starts again.
_VITAL_TASK = re.compile(r"(backends/v\d/src/(backend|queue)|router/src/(infer|queue|validation))\.rs")
_OVERFLOW = re.compile(r"thread '[^']*'( \(\d+\))? has overflowed its stack")
_DROPPED = ("DEBUG", "")


class RouterLog:
    def __init__(self) -> None:
        # After a panic in its batching task the router stays up and healthy, and every request hangs.
        self.fatal_panic: str | None = None
        self.has_overflowed = False  # its stack, as a schema that refers to itself makes it do

    def parse(self, line: str) -> tuple[str, str] | None:
        if line.startswith("{"):
            return _read_entry(line)
        if _OVERFLOW.match(line):
            self.has_overflowed = True
            return "ERROR", f"{line}, as a request with a recursive JSON schema makes it do"
        panic = _PANIC.match(line)
        if panic and _VITAL_TASK.search(panic["place"]):
            self.fatal_panic = line.rstrip(":")
        return ("ERROR", line) if panic or line.startswith("Error: ") else None


def _read_entry(line: str) -> tuple[str, str]:
    try:
        entry = json.loads(line)
        level, message = str(entry["level"]), str(entry.get("message") or entry.get("error", ""))
    except (ValueError, TypeError, KeyError, RecursionError):
        return _DROPPED  # cut short, by a large grammar among the request's parameters
    if message.startswith(_HOLDS_GENERATED_TEXT):
        return _DROPPED
    if message.startswith(_ROUTINE):
        return "DEBUG", message
    span = entry.get("span") or {}
    timings = [f"{name}={span[name]}" for name in _TIMINGS if name in span]
    if timings:
        message = f"{span.get('name')}: {message} ({', '.join(timings)})"
    # An error inside a span is one request's, and must not be taken for the cause of the router's death.
    return "WARNING" if level == "WARN" or (level == "ERROR" and span) else level, message
