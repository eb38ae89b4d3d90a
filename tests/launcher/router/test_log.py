import json

import pytest

from launcher.router.log import RouterLog

SPAN = {"name": "generate", "parameters": 'stop: ["private"]', "total_time": "9ms", "queue_time": "1ms"}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (
            {"level": "INFO", "message": "Success", "span": SPAN},
            ("INFO", "generate: Success (total_time=9ms, queue_time=1ms)"),
        ),
        ({"level": "ERROR", "message": "Too long", "span": {"name": "generate"}}, ("WARNING", "Too long")),
        ({"level": "ERROR", "message": "No tokenizer"}, ("ERROR", "No tokenizer")),
        ({"level": "WARN", "message": "Careful"}, ("WARNING", "Careful")),
        ({"level": "WARN", "message": "no pipeline tag found"}, ("DEBUG", "no pipeline tag found")),
        ({"level": "INFO", "message": 'Current text "private"'}, ("DEBUG", "")),
    ],
)
def test_entries(entry, expected):
    assert RouterLog().parse(json.dumps(entry)) == expected


def test_an_entry_that_was_cut_short_is_dropped():
    log = RouterLog()
    assert log.parse(json.dumps({"level": "INFO", "message": "Success", "span": SPAN})[:-5]) == ("DEBUG", "")
    assert log.parse("plain text") is None


def test_the_routers_dying_words_are_an_error():
    assert RouterLog().parse("Error: Backend(Warmup)") == ("ERROR", "Error: Backend(Warmup)")


def test_the_death_of_a_tokenizer_worker_is_fatal():
    log = RouterLog()
    log.parse("thread 'tokio-runtime-worker' panicked at router/src/validation.rs:473:59:")
    assert log.fatal_panic


def test_a_panic_in_the_batching_task_is_fatal_and_one_in_a_request_is_not():
    log = RouterLog()
    panic = "thread 'tokio-runtime-worker' panicked at backends/v2/src/backend.rs:360:14:"
    assert log.parse("thread 'tokio-runtime-worker' panicked at router/src/server.rs:9:1:")[0] == "ERROR"
    log.parse(json.dumps({"level": "INFO", "message": "Success", "span": {"parameters": panic}}))
    assert log.fatal_panic is None
    log.parse(panic)
    assert log.fatal_panic == panic.rstrip(":")


def connected():
    log = RouterLog()
    assert log.parse(json.dumps({"level": "INFO", "message": "Connected"})) == ("INFO", "Connected")
    return log


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("Input validation error: grammar is not valid: private", "grammar is not valid"),
        ("Input validation error: cannot compile regex from schema: private", "cannot compile regex"),
        ("Input validation error: invalid image content: private", "Input validation error"),
        ("Tokenization Input validation error: tokenizer error private", "Input validation error"),
        ("Request failed during generation: Server error: (private", "Request failed during generation"),
        ("Server error: The adapter private is unknown", "Server error"),
        ("Template error: syntax error: private", "Template error"),
        ("Tool error: Tool with name private not found", "Tool error"),
        ("Success\nprivate", "router/src/new.rs:7"),
        ("What another release says of private", "router/src/new.rs:7"),
        ("Input validation error: `inputs` must have less than 8 tokens. Given: 9", "8 tokens. Given: 9"),
    ],
)
def test_a_message_keeps_only_the_routers_own_words(message, kept):
    entry = {"level": "ERROR", "message": message, "filename": "router/src/new.rs", "line_number": 7}
    _, text = connected().parse(json.dumps(entry))
    assert (kept in text, "private" in text) == (True, False)


def test_an_older_routers_panic_keeps_its_place_and_not_its_message():
    log = connected()
    said = "thread 'worker' panicked at router/src/infer.rs:9:1"
    assert log.parse("thread 'worker' panicked at 'inside `private`', router/src/infer.rs:9:1") == (
        "ERROR",
        said,
    )
    assert log.fatal_panic == said
