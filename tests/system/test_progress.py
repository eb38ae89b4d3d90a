import json
import subprocess
import sys
import threading

import pytest
from loguru import logger

from launcher.process.children import Child
from shard.system import progress
from shard.system.progress import ChildProgress, Progress, report
from shard.system.progress_text import BYTES, Count
from tests.support.servers import ROOT, clean_environment, wait_for
from tests.support.terminal import on_terminal

# `shown()` returns once the count has been shown, so that nothing here depends on a clock.
PRELUDE = """
import os, sys, threading
from loguru import logger
from shard.system import progress
from shard.system.logs import configure_logging
progress.REDRAW_SECONDS = progress.FIRST_LINE_SECONDS = 0.01
ticks = threading.Semaphore(0)
def work(then=lambda: None):
    with progress.Progress("Sorting [b]\\x1b", 4, "socks", measure=lambda: ticks.release()) as job:
        job.advance(3)
        shown()
        logger.warning("One is odd")
        shown()
        then()
        job.advance()
def shown():
    while ticks.acquire(blocking=False): pass
    for _ in range(3): ticks.acquire(timeout=1)
"""


def python(code):
    return [sys.executable, "-c", PRELUDE + code]


def piped(code):
    return subprocess.run(python(code), cwd=ROOT, env=clean_environment(), capture_output=True, text=True)


def messages(lines):
    return [line[32:] for line in lines]


@pytest.mark.parametrize("columns", [100, 40])
def test_a_terminal_gets_a_bar_that_leaves_only_the_log_behind(columns):
    session = on_terminal(python("configure_logging(); work(); print('{}')"), columns=columns)
    bars = [part for part in session.written.replace("\n", "\r").split("\r") if "━" in part]
    assert any("3 of 4 socks" in bar for bar in bars)
    assert {len(bar) for bar in bars} == {columns - 1}
    odd, took = messages(session.screen)
    assert odd == "One is odd"
    assert took.startswith("Sorting [b]\\x1b took")
    assert "\x1b" not in session.written and session.stdout == "{}\n"


def test_a_library_draws_a_bar_with_no_log_of_ours():
    session = on_terminal(python("logger.remove(); work()"))
    assert session.bars and not session.screen


def test_a_quiet_log_has_no_bar():
    session = on_terminal(python("configure_logging('warn'); work()"))
    assert not session.bars and messages(session.screen) == ["One is odd"]


def test_a_pipe_gets_plain_lines():
    done = piped("configure_logging(); work()")
    assert "\x1b" not in done.stderr and done.stdout == ""
    assert "Sorting [b]\\x1b: 3 of 4 socks, 0:00 so far, about 0:00 left" in messages(
        done.stderr.splitlines()
    )


def test_a_json_log_gets_objects_even_beside_a_terminal():
    session = on_terminal(python("configure_logging(style='json'); work()"))
    assert any("3 of 4 socks" in json.loads(line)["message"] for line in session.stdout.splitlines())
    assert session.written == ""


def test_the_launcher_draws_a_childs_bar_and_takes_it_away_when_the_child_is_killed():
    child = python(
        "from shard.jobs.frame import run_job; import time\n"
        "def die():\n"
        "    while not os.path.exists(os.environ['DRAWN']): time.sleep(0.01)\n"
        "    os.kill(os.getpid(), 9)\n"
        "run_job(lambda: work(die))"
    )
    session = on_terminal(
        python(
            "import tempfile; from launcher.process.children import Child\n"
            "folder, draw = tempfile.TemporaryDirectory(), progress.bar\n"
            "def drawn(count, *rest):\n"
            "    if count.done: open(folder.name + '/drawn', 'w').close()\n"
            "    return draw(count, *rest)\n"
            "progress.bar = drawn; configure_logging()\n"
            "env = dict(os.environ, DRAWN=folder.name + '/drawn')\n"
            f"with Child('job', {child!r}, env) as job: job.wait()\n"
            "logger.info('Over'); print(len(progress._running))"
        )
    )
    assert any("3 of 4 socks" in bar for bar in session.bars)
    assert (messages(session.screen), session.stdout) == (["job: One is odd", "Over"], "0\n")


def test_lines_grow_rarer_and_never_stop():
    job, gaps = Progress("Waiting"), []
    job._ended.wait = lambda gap: gaps.append(gap) or len(gaps) == 6
    job._keep_showing(progress.FIRST_LINE_SECONDS, progress.LONGEST_SILENCE_SECONDS)
    assert gaps == [5, 10, 20, 30, 30, 30]


def test_a_failure_or_a_quiet_job_claims_nothing_and_leaves_no_thread():
    said = []
    sink = logger.add(said.append)
    with pytest.raises(KeyError), Progress("Failing"):
        raise KeyError
    with Progress("Hushed", quiet=True):
        pass
    logger.remove(sink)
    for thread in threading.enumerate():
        if thread.name == "progress":
            thread.join(10)
            assert not thread.is_alive()
    assert said == []


def test_a_report_counts_for_the_innermost_job_of_its_own_thread():
    report(1, 2)
    with Progress("Outer", quiet=True) as outer:
        with Progress("Inner", quiet=True) as inner:
            report(1, 3, "socks")
        report(2, 5, "shoes")
        other = threading.Thread(target=report, args=(4, 5))
        other.start()
        other.join()
    assert (str(inner.count), str(outer.count)) == ("1 of 3 socks", "2 of 5 shoes")


def test_a_childs_nameless_count_is_that_of_the_job_which_started_it():
    child = python(
        "from shard.jobs.frame import run_job\n"
        "run_job(lambda: (progress.report(2, 7), threading.Event().wait()))"
    )
    with Progress("Converting", quiet=True) as job, Child("job", child, clean_environment()):
        wait_for(lambda: job.count.done, lambda: "a report")
    assert (job.count.what, str(job.count)) == ("Converting", "2 of 7")


def test_counts_in_words():
    assert str(Count("", 3 << 30, BYTES, 1 << 20)) == "1.0 MiB of 3.0 GiB"
    assert str(Count("", None, "lines", 12345)) == "12,345 lines"
    assert str(Count("")) == ""


@pytest.mark.parametrize("line", ["words", '{"progress": ', '{"progress": 1, "count": {"other": 1}}'])
def test_other_lines_of_a_child_are_left_for_the_log(line):
    assert not ChildProgress().hear(line)
