"""The frame around jobs, with real processes. Other tests run the jobs in their own."""

import sys

import pytest

from launcher.process.children import ChildFailed, run_child
from tests.support.checkpoints import all_tensors, served_dir, to_pickle


def test_the_converter_runs_as_a_process(copy_of, tiny_model):
    to_pickle(folder := copy_of())

    assert all_tensors(served_dir(folder)) == all_tensors(tiny_model())


@pytest.mark.parametrize(
    ("error", "cause", "fix"),
    [
        ("SetupError('It broke', 'mend it.')", "It broke", "mend it."),
        ("KeyError('a key')", "KeyError: 'a key'", "LOG_LEVEL=debug"),
    ],
)
def test_a_jobs_failure_reaches_the_launcher_as_a_cause_and_a_fix(error, cause, fix):
    script = f"from shard.jobs.frame import *\ndef work(): raise {error}\nrun_job(work)"

    with pytest.raises(ChildFailed) as caught:
        run_child("job", [sys.executable, "-c", script])
    assert caught.value.cause.endswith(cause) and fix in caught.value.fix
