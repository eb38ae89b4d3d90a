"""The compile cache, and the compiler's workers."""

import signal
import sys
from pathlib import Path

import pytest

from launcher.commands.export import export
from launcher.plan.compile_cache import compile_workers
from launcher.process.children import run_child
from shard.types import SetupError
from tests.support.checkpoints import (
    LLAMA_2_7B,
    assert_says,
    assert_serves_like,
    config_only,
    edit_json,
    edit_tensors,
    finding,
    options,
    plan,
    planner,
    refusal,
)
from tests.support.hosts import GIB
from tests.support.neuron import COMPILE_LINE, library_env
from tests.support.servers import launched

pytestmark = pytest.mark.slow

PLAN = """
import sys
from launcher.settings.options import Options
from launcher.plan.preparation import prepare
print(prepare(Options(sys.argv[1], emulate=True, max_total_tokens=64)).config.compiled_dir)
"""


def neffs(model, **fields):
    return Path(plan(model, **fields).config.compiled_dir)


def test_the_second_start_compiles_nothing_nor_does_a_fine_tune(inf2, tiny_model, copy_of, jobs):
    tuned = copy_of()
    edit_tensors(tuned, lambda tensors: {name: -array for name, array in tensors.items()})
    edit_json(tuned / "config.json", _name_or_path="tuned", eos_token_id=[2, 3])

    assert len({neffs(model, dtype="float32") for model in (tiny_model(), tiny_model(), tuned)}) == 1
    assert_serves_like(plan(tuned, dtype="float32").config, tuned)
    assert jobs == ["compile"]


def test_whatever_shapes_a_graph_has_an_entry_of_its_own(inf2, tiny_model, monkeypatch):
    changes = {
        "max_batch_size": 2,
        "max_total_tokens": 200,
        "dtype": "float16",
        "num_cores": 1,
        "quantize": "int8",
        "enable_prefill_logprobs": True,
        "emulate": True,
    }
    entries = [neffs(tiny_model()), neffs(tiny_model(rope_theta=1e4))]
    entries += [neffs(tiny_model(), **{name: value}) for name, value in changes.items()]
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1")
    entries.append(neffs(tiny_model()))
    inf2.install({"transformers": "4.45.2"})
    entries.append(neffs(tiny_model()))

    assert len(set(entries)) == len(entries)


def test_a_larger_cached_build_is_never_chosen_and_a_miss_lists_what_there_is(inf2, tiny_model, jobs):
    built = {size: neffs(tiny_model(), max_batch_size=size) for size in (4, 8)}

    assert neffs(tiny_model(), max_batch_size=4) == built[4] != built[8]
    assert jobs == ["compile", "compile"]
    assert_says(
        finding("graphs", tiny_model(), max_batch_size=6),
        "not in the compile cache",
        "max_batch_size is 6 here and 4 there",
        "max_batch_size is 6 here and 8 there",
    )


def test_a_cache_that_has_become_read_only_still_spares_the_compiler(
    inf2, tiny_model, tmp_path, jobs, monkeypatch
):
    first = neffs(tiny_model())
    monkeypatch.setattr("shard.artifact.cache.is_writable", lambda folder: False)  # no mode stops root
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    assert (neffs(tiny_model()), jobs) == (first, ["compile"])


def test_a_cached_neff_that_has_changed_is_compiled_again(inf2, tiny_model, jobs):
    neff = next(neffs(tiny_model()).glob("*.neff"))
    content = neff.read_bytes()
    neff.write_bytes(content[::-1])
    neffs(tiny_model())

    assert (neff.read_bytes(), jobs) == (content, ["compile", "compile"])


def test_two_processes_at_once_compile_each_graph_once(machine, tiny_model):
    argv = (sys.executable, "-c", PLAN, tiny_model())
    with launched(*argv, env=library_env("double")) as one, launched(*argv, env=library_env("double")) as two:
        assert (one.wait(), two.wait()) == (0, 0), one.output() + two.output()
        assert one.last_line() == two.last_line()
        log, count = one.output() + two.output(), len(list(Path(one.last_line()).glob("*.neff")))

    assert log.count(COMPILE_LINE) == count == 2
    assert_says(log, "Waiting for another process", "Compiled 1 of 2 graphs", "Compiled 2 of 2 graphs")


@pytest.mark.parametrize("victim", ["a worker", "the whole job"])
def test_a_killed_compiler_is_explained_and_leaves_no_entry(victim, inf2, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_DOUBLE_COMPILE", "kill")
    if victim == "the whole job":
        dies = ["/bin/sh", "-c", f"kill -{signal.SIGKILL.value} $$"]
        monkeypatch.setattr("launcher.plan.compile_cache.run_child", lambda name, _: run_child(name, dies))

    with pytest.raises(SetupError) as caught:
        export(options(tiny_model()), tmp_path / "out/artifact", workers=2)

    assert_says(str(caught.value), "out of memory", "fewer than 2", "host with more memory")
    assert [path.suffix for path in (inf2.cache / "compiled").iterdir()] == [".lock"]
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize(
    ("host", "limit", "expected"), [(16, None, 1), (64, None, 6), (768, None, 32), (768, 32, 2)]
)
def test_workers_are_bounded_by_memory_and_the_cgroup(host, limit, expected, inf2, tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.plan.host.thread_count", lambda _: 32)
    inf2.set_memory(host)
    inf2.write("sys/fs/cgroup/memory.max", limit * GIB if limit else "max")
    made = planner(config_only(tmp_path / "7b", LLAMA_2_7B))

    assert compile_workers(made.checkpoint.spec, made.config, made.host) == expected


def test_the_bound_reaches_the_compiler_and_the_flag_overrides_it(inf2, tiny_model, tmp_path, logs):
    inf2.set_memory(3)
    export(options(tiny_model()), tmp_path / "one")
    export(options(tiny_model(), max_batch_size=2), tmp_path / "three", workers=3)

    assert_says("\n".join(logs), "4 graphs, 1 at a time", "4 graphs, 3 at a time", "seem enough for 1")


def test_a_miss_under_sagemaker_warns_of_the_start_up_window_before_compiling(inf2, tiny_model, logs):
    plan(tiny_model(), sagemaker=True)
    warning = next(n for n, line in enumerate(logs) if "may outlast SageMaker's start-up window" in line)

    assert_says(logs[warning], "neuron-shard export", "ContainerStartupHealthCheckTimeoutInSeconds")
    later = "\n".join(logs[warning:])
    assert_says(later, "Checking the model and the host took", "worker(s)...", "worker(s) took")
    assert finding("graphs", tiny_model(), sagemaker=True) == "ok: in the compile cache"


def test_a_compiler_failure_is_quoted(inf2, tiny_model, monkeypatch):
    monkeypatch.setenv("NEURON_DOUBLE_COMPILE", "[NLA001] bad graph")
    # Every graph fails, and of several workers any may be the first to say so.
    monkeypatch.setattr("launcher.plan.compile_cache.compile_workers", lambda *_: 1)

    assert_says(
        refusal(tiny_model()), "The Neuron compiler failed on the graph decode-128", "[NLA001] bad graph"
    )
