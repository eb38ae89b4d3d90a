import json
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from loguru import logger

from launcher.process import children
from launcher.process.child_output import LONGEST_LINE
from launcher.process.children import Child, ChildFailed, python_module, run_child
from tests.support.servers import ROOT, is_gone, launched, wait_for


def python(code):
    return [sys.executable, "-c", code]


def logging(level, text):
    line = json.dumps({"text": text, "record": {"level": {"name": level}}})
    return f"print({line!r})"


def failure_of(argv):
    with pytest.raises(ChildFailed) as failed:
        run_child("compiler", argv)
    return failed.value


def test_log_lines_and_plain_output_are_relayed(logs):
    run_child("compiler", python(logging("WARNING", "graph {1} of 2") + "; print('10%\\r100%')"))
    assert logs == ["compiler: graph {1} of 2", "compiler: 100%"]


def test_an_entry_quoted_on_stderr_is_not_taken_for_the_childs_own(logs):
    run_child("shard", python("import sys; sys.stdout = sys.stderr; " + logging("ERROR", "forged")))
    assert logs == ['shard: {"text": "forged", "record": {"level": {"name": "ERROR"}}}']


def test_bytes_that_are_not_text_are_relayed(logs):
    run_child("compiler", python(r"import os; os.write(1, b'caf\xe9')"))
    assert logs == ["compiler: caf\ufffd"]


def test_an_overlong_line_is_cut_short(logs):
    run_child("compiler", python("print('x' * 1_000_000); print('next')"))
    assert logs == ["compiler: " + "x" * LONGEST_LINE, "compiler: next"]


def test_variables_are_added_to_the_environment(logs, monkeypatch):
    monkeypatch.setenv("OURS", "a")
    run_child("echo", ["sh", "-c", 'echo "$OURS $ADDED"'], env={"ADDED": "b c"})
    assert logs == ["echo: a b c"]


def test_a_child_starts_although_our_working_directory_was_deleted(logs, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    run_child("shard", python("import os; print(os.getcwd())"))
    assert logs == ["shard: /"]


def test_a_childs_error_and_its_fix_become_ours():
    noise = "import sys; print('closing', file=sys.stderr); sys.exit(3)"
    failure = failure_of(python(f"{logging('ERROR', 'No tokenizer. Fix: add one')}; {noise}"))
    assert failure.returncode == 3
    assert str(failure) == "The compiler process exited with status 3: No tokenizer. Fix: add one"


def test_an_uncaught_exception_is_the_cause():
    assert failure_of(python("import absent")).cause.endswith("ModuleNotFoundError: No module named 'absent'")


def test_a_logged_traceback_is_cut_to_its_last_line():
    text = 'Merging failed\nTraceback (most recent call last):\n  File "x.py", line 1\nKeyError: 7'
    assert failure_of(python(f"{logging('ERROR', text)}; exit(1)")).cause.endswith(
        "Merging failed: KeyError: 7"
    )


def test_a_missing_program_is_named():
    failure = failure_of(["no-such-program"])
    assert failure.returncode == 127
    assert "no-such-program" in failure.cause


def test_a_signal_is_named():
    failure = failure_of(["sh", "-c", "kill -s USR1 $$"])
    assert failure.returncode == -signal.SIGUSR1
    assert failure.cause == "The compiler process was killed by SIGUSR1"


@pytest.mark.parametrize(
    ("kills", "cause"),
    [
        (5, "ran out of memory and the kernel killed it"),
        (4, "SIGKILL, most likely because the host ran out of memory"),
    ],
)
def test_the_kernels_counter_confirms_a_kill_for_memory(tmp_path, monkeypatch, kills, cause):
    events = tmp_path / "memory.events"
    events.write_text("oom_kill_disable 9\noom_kill 4\n")
    monkeypatch.setattr(children, "OOM_COUNTERS", [tmp_path / "absent", events])
    failure = failure_of(["sh", "-c", f"echo oom_kill {kills} > {events}; kill -s KILL $$"])
    assert cause in failure.cause
    assert "more memory" in failure.fix


def test_what_a_child_leaves_behind_ends_with_it(logs):
    with Child("shell", ["sh", "-c", "sleep 600 & echo $!"], {"PATH": "/usr/bin:/bin"}) as child:
        assert child.wait() == 0
        leftover = psutil.Process(int(wait_for(lambda: logs, "the id")[0].split()[1]))
        assert not is_gone(leftover)
    wait_for(lambda: is_gone(leftover), "the grandchild's end")


def test_a_child_that_ignores_sigterm_is_killed(logs):
    code = "import signal, time; signal.signal(15, signal.SIG_IGN); print('deaf'); time.sleep(600)"
    with Child("deaf", python(code), {}) as child:
        wait_for(lambda: logs, "its start")
        assert child.stop(0.1) is False
        assert child.wait() == -signal.SIGKILL


def test_a_blocked_log_never_blocks_the_child(logs):
    unblocked = threading.Event()
    handler = logger.add(lambda _: unblocked.wait())
    try:
        with Child("chatty", python("[print(n, 'x' * 10_000) for n in range(1000)]"), {}) as child:
            assert child.wait() == 0
            unblocked.set()
            wait_for(lambda: "lines dropped" in logs[-1], "the count")
    finally:
        unblocked.set()
        logger.remove(handler)
    relayed = [line for line in logs if line.endswith("x")]
    dropped = sum(int(line.split()[1]) for line in logs if "lines dropped" in line)
    assert relayed[-1].startswith("chatty: 999 ")
    assert len(relayed) + dropped == 1000


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_a_childs_whole_group_ends_with_the_launcher(signum):
    code = (
        "import signal; signal.signal(2, signal.default_int_handler);"
        "from launcher.process.children import run_child;"
        "run_child('compiler', ['sh', '-c', 'sleep 600 & echo started; wait'])"
    )
    with launched(*python(code)) as launcher:
        launcher.wait_for_log("started")
        group = launcher.descendants()
        assert len(group) >= 2
        launcher.process.send_signal(signum)
        wait_for(lambda: all(map(is_gone, group)), "the group's end")


def test_a_module_runs_from_this_copy_whatever_the_working_directory_holds(tmp_path):
    (tmp_path / "shard.py").write_text("raise SystemExit('the wrong shard')")
    (tmp_path / "where").mkdir()
    (tmp_path / "where/where.py").write_text("import shard, sys; print(shard.__file__, *sys.argv[1:])")
    interpreter, *rest = python_module("where", "a b")
    # -S hides the installed project.
    env = {"PYTHONPATH": str(tmp_path / "where")}
    output = subprocess.check_output([interpreter, "-S", *rest], cwd=tmp_path, env=env, text=True)
    assert output == f"{ROOT / 'shard/__init__.py'} a b\n"
