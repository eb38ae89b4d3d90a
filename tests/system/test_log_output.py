import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from loguru import logger

from shard.system import log_output
from shard.system.logs import configure_logging, finish_log, parse_line
from tests.support.servers import DEADLINE, ROOT

LINES = 900  # of 1 kB each, and so far more than a pipe holds


@pytest.fixture
def reader(monkeypatch):
    """`reader(style)` logs to a pipe, and is a function that ends the log and gives what the pipe got."""
    read_end, write_end = os.pipe()
    with open(read_end) as source, open(write_end, "w") as stream, ThreadPoolExecutor(1) as pool:

        def read():
            content = pool.submit(source.read)
            logger.remove()
            stream.close()
            return content.result(DEADLINE).splitlines()

        def start(style, blocking=True):
            os.set_blocking(write_end, blocking)
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stderr" if style == "text" else "stdout", stream)
                configure_logging("info", style)
            return read

        yield start
    logger.remove()
    logger.add(sys.__stderr__)


def log_a_lot():
    for number in range(LINES):
        logger.info("Request {} ran in {}", number, "é" * 1000)
    logger.error("The cause")


def text_of(line, style):
    return {
        "text": lambda: re.fullmatch(r"[-\d]{10} [:.\d]{12} \w+ +(.*)", line)[1],
        "json": lambda: json.loads(line)["message"],
        "tgi": lambda: parse_line(line)[1],
    }[style]()


@pytest.mark.parametrize("blocking", [True, False])
def test_a_reader_that_comes_late_gets_every_line(reader, blocking):
    read = reader("text", blocking)
    log_a_lot()
    *lines, last = (text_of(line, "text") for line in read())
    assert lines == [f"Request {number} ran in {'é' * 1000}" for number in range(LINES)]
    assert last == "The cause"


@pytest.mark.parametrize("style", ["text", "json", "tgi"])
def test_past_the_backlog_each_gap_is_counted_in_its_place(reader, monkeypatch, style):
    monkeypatch.setattr(log_output, "BACKLOG_CHARACTERS", 100_000)
    read = reader(style)
    log_a_lot()
    *lines, last = (text_of(line, style) for line in read())
    expected = 0
    for line in lines:
        if gap := re.match(r"(\d+) lines dropped here", line):
            expected += int(gap[1])
        else:
            assert line.startswith(f"Request {expected} ")
            expected += 1
    assert expected == LINES > 2 * len(lines) and last == "The cause"


def test_with_no_time_left_the_last_lines_go_first(reader, monkeypatch):
    monkeypatch.setattr(log_output, "_LAST_SECONDS", 0)
    read = reader("text")
    log_a_lot()
    finish_log(0)
    monkeypatch.undo()
    lines = read()
    assert lines[-1].endswith("The cause") and len(lines) < LINES / 4


def logging_process(ending):
    program = f"""
import os
from shard.system.logs import configure_logging, logger
configure_logging()
{ending}
"""
    return subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True, cwd=ROOT)


def test_a_process_exits_although_its_log_is_never_read():
    ending = "import shard.system.log_output as o; o._STALL_SECONDS = o._LAST_SECONDS = 0.1\n"
    with logging_process(ending + "[logger.info(f'Request {n} ran in {0:01000}') for n in range(999)]") as it:
        try:
            assert it.wait(60) == 0
        finally:
            it.kill()


@pytest.mark.parametrize(
    "ending",
    [
        "import shard.system.log_output as o; o._WRITE_SECONDS = 60; logger.error('The cause'); os._exit(1)",
        "os.wait() if os.fork() else (logger.error('The cause'), os._exit(1))",
    ],
    ids=["a crash", "a forked worker"],
)
def test_a_line_is_out_before_an_abrupt_end(ending):
    assert logging_process(ending).communicate(timeout=DEADLINE)[1].endswith("The cause\n")
