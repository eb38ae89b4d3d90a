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
