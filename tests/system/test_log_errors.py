"""An exception, a warning or a panic may quote a request, and the log shows only where it arose."""

import os
import subprocess
import sys

import pytest
from loguru import logger

from launcher.process.children import Child
from shard.system import log_errors
from shard.system.logs import configure_logging
from tests.support.servers import ROOT, wait_for

SECRET = "the door code\nis 4729"


@pytest.mark.parametrize("style", ["text", "json", "tgi"])
def test_a_traceback_has_its_places_and_types_and_no_message(capsys, monkeypatch, style):
    monkeypatch.setattr(log_errors, "_sees_requests", True)
    configure_logging("trace", style)
    try:
        with logger.catch(message="Failed"):
            try:
                {}[SECRET]
            except KeyError as error:
                raise ValueError(SECRET) from error
    finally:
        logger.remove()
        logger.add(sys.__stderr__)
    log = "".join(capsys.readouterr())
    assert "door" not in log and "4729" not in log
    assert log.index("KeyError") < log.index("ValueError") and __file__ in log


@pytest.mark.parametrize("start", ["run_job(load)", "main(ShardConfig('model'))"])
def test_a_failure_before_any_request_keeps_the_error_that_led_to_it(start):
    program = f"""
from shard.config import ShardConfig
from shard.jobs.frame import run_job
def load(*_):
    try:
        __import__("lib" + "tide")
    except ImportError as error:
        raise RuntimeError("Look up to see why") from error
if {"main" in start}:
    import shard.main
    shard.main._load, main = load, shard.main.main
{start}
"""
    command, env = [sys.executable, "-c", program], {**os.environ, "LOG_LEVEL": "debug"}
    ran = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert ran.returncode == 1 and "No module named 'libtide'" in ran.stdout


def test_what_python_would_print_by_itself_has_no_message():
    program = """
import logging, sys, threading, warnings
from shard.system.log_errors import withhold_stray_messages
from shard.system import log_errors
from shard.system.logs import configure_logging
configure_logging()
withhold_stray_messages()
text = sys.argv[1]
class Careless:
    def __del__(self):
        {}[text]
Careless()
thread = threading.Thread(target=int, args=[text])
thread.start(), thread.join()
warnings.warn(text, FutureWarning)
logging.getLogger("library").error(f"Cannot handle {text}", exc_info=OSError(text))
getattr(sys, text)
"""
    ran = subprocess.run([sys.executable, "-c", program, SECRET], capture_output=True, text=True, cwd=ROOT)
    assert ran.returncode == 1 and "door" not in ran.stderr and "4729" not in ran.stderr
    for sign in ("KeyError", "ValueError", "FutureWarning", "from library", "OSError", "AttributeError"):
        assert sign in ran.stderr


@pytest.mark.parametrize("sees_requests", [False, True])
def test_a_panics_message_is_relayed_only_before_requests_come(logs, tmp_path, sees_requests):
    place = "thread '<unnamed>' (7) panicked at src/normalizer.rs:9:5:"
    note = "note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace"
    panic = f"{place}\nbyte index 3 is not a char boundary of `{SECRET}`\n{note}\nafterwards"
    script = 'while [ ! -e "$1" ]; do sleep 0.02; done; printf "%s\\n" "$2" >&2'
    with Child("shard", ["sh", "-c", script, "sh", tmp_path / "go", panic], {}) as child:
        if sees_requests:
            child.expect_requests()
        (tmp_path / "go").touch()
        wait_for(lambda: "shard: afterwards" in logs, lambda: logs)
    assert logs[0] == f"shard: {place}" and len(logs) == (3 if sees_requests else 5)
    assert ("4729" in str(logs)) != sees_requests
