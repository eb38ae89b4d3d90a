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
# These have only numbers filled in.
_WHOLLY_SAFE = re.compile(
    r"Success|Prefix \d+ - Suffix \d+|Model is overloaded|Incomplete generation( stream)?"
    r"|(Tokenization )?Input validation error: (`|you must use|one of `|grammar is not supported).*"
    r"|signal received, starting graceful shutdown|Failed to bind to .*"
)
# What follows these may quote a grammar, a tool's name, a message or the shard's refusal.
_SAFE_OPENING = re.compile(
    r"(Tokenization )?Input validation error(: (grammar is not valid|cannot compile regex from schema))?"
    r"|Request failed during generation|Server error|Template error|Missing template va[rt]iable|Tool error"
    r"|Could not connect to Text Generation server"
)
_LAST_BEFORE_REQUESTS = "Connected"
_TIMINGS = ("total_time", "queue_time", "inference_time", "time_per_token")
_THREAD = r"thread '[\w<> -]*'( \(\d+\))?"
# Before Rust 1.73 the message stood between `at` and the place. Since then it takes the following lines.
_PANIC = re.compile(rf"(?P<opening>{_THREAD} panicked at )('.*', )?(?P<place>[\w./+-]+\.rs:\d+:\d+)?")
# The batching task and the tokenizer's workers, which the router never starts again.
_VITAL_TASK = re.compile(r"(backends/v\d/src/(backend|queue)|router/src/(infer|queue|validation))\.rs")
_OVERFLOW = re.compile(rf"{_THREAD} has overflowed its stack")
_DROPPED = ("DEBUG", "")


class RouterLog:
    def __init__(self) -> None:
        # After a panic in its batching task the router stays up and healthy, and every request hangs.
        self.fatal_panic: str | None = None
        self.has_overflowed = False  # its stack, as a schema that refers to itself makes it do
        self._takes_requests = False

    def parse(self, line: str) -> tuple[str, str] | None:
        if line.startswith("{"):
            return self._read_entry(line)
        if overflow := _OVERFLOW.match(line):
            self.has_overflowed = True
            return "ERROR", f"{overflow[0]}, as a request with a recursive JSON schema makes it do"
        if panic := _PANIC.match(line):
            said = panic["opening"] + (panic["place"] or "an unknown place")
            if _VITAL_TASK.search(said):
                self.fatal_panic = said
            return "ERROR", said if self._takes_requests else line
        return ("ERROR", line) if line.startswith("Error: ") else None

    def _read_entry(self, line: str) -> tuple[str, str]:
        try:
            entry = json.loads(line)
            level, message = str(entry["level"]), str(entry.get("message") or entry.get("error", ""))
        except (ValueError, TypeError, KeyError, RecursionError):
            return _DROPPED  # cut short, by a large grammar among the request's parameters
        if message.startswith(_HOLDS_GENERATED_TEXT):
            return _DROPPED
        if message.startswith(_ROUTINE):
            return "DEBUG", message
        message = self._safe_part(message, f"{entry.get('filename')}:{entry.get('line_number')}")
        self._takes_requests |= message == _LAST_BEFORE_REQUESTS
        span = entry.get("span") or {}
        timings = [f"{name}={span[name]}" for name in _TIMINGS if name in span]
        if timings:
            message = f"{span.get('name')}: {message} ({', '.join(timings)})"
        # An error inside a span is one request's, and must not be taken for the cause of the router's death.
        return "WARNING" if level == "WARN" or (level == "ERROR" and span) else level, message

    def _safe_part(self, message: str, place: str) -> str:
        """Once there are requests, only what is known to be the router's own wording is kept."""
        if _WHOLLY_SAFE.fullmatch(message):
            return message
        if opening := _SAFE_OPENING.match(message):
            return f"{opening[0]}; the client is told why"
        return (
            f"A message from {place} is left out, as it may quote a request"
            if self._takes_requests
            else message
        )
