"""The route through neuronx-cc's command line and libnrt's C API, on stand-ins for both."""

import gc
import json
import math
import os
import re
from ctypes import byref, c_void_p

import numpy as np
import pytest
import torch

from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.native.compiling import compile_graphs
from shard.backends.neuron.native.graph import trace
from shard.backends.neuron.native.sdk import libnrt_api, neuronx_cc
from shard.backends.neuron.native.sdk.libnrt import Libnrt
from shard.backends.neuron.native.sdk.libnrt_api import CONSTANTS, DECLARATIONS, STATUSES, Api, NrtError
from shard.text import Vocabulary
from shard.types import SetupError
from tests.backends.adapter_contract import rearrange, widest
from tests.backends.contract import Driver
from tests.support import native
from tests.support.models import assert_greedy
from tests.support.neuron import edited_copy, gap
from tests.support.peers import NEURON_SDK, peer
from tests.support.servers import clean_environment, run_command, serving
from tests.support.stand_in_sdk import HERE, NEFF_MARKER, compile_c

DOUBLE = NEFF_MARKER + trace("double", lambda g: g.output("y", "host", g.fed("x", "f32", 2) * 2.0)).module
SHAPE = [
    "--max-batch-size",
    2,
    "--max-total-tokens",
    48,
    "--max-batch-total-tokens",
    256,
    "--dtype",
    "float32",
]
FEW = ["--few-graphs", "--no-shortlist"]


def load(folder, **fields):
    return native.load(folder, emulate=False, **{**native.FEWEST_GRAPHS, "few_graphs": True, **fields})


@pytest.mark.parametrize(("cores", "dtype"), [(1, "float32"), (2, "bfloat16"), (4, "float32")])
def test_every_kind_of_graph_gives_transformers_logits_and_all_is_freed(libnrt, tiny_model, cores, dtype):
    backend = load(tiny_model(), num_cores=cores, dtype=dtype)
    assert backend.calls.device.runtime.name == "libnrt"
    assert libnrt("runs") == libnrt("kept_rings") == libnrt("models")
    backend.warmup()
    native.exercise(Driver(backend, tiny_model(), **({"tolerance": 0.4} if dtype == "bfloat16" else {})))
    assert libnrt("models") == cores * len(backend.calls.device.shapes)

    del backend
    gc.collect()
    assert (libnrt("models"), libnrt("tensors")) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("cores", [1, 2, 4])
def test_the_command_serves_transformers_tokens_with_no_torch_neuronx(
    stand_in_sdk, tiny_model, tmp_path, cores
):
    prompt, env = "Once upon a time there was", stand_in_sdk.environment(tmp_path)
    with serving(
        "--model-id", tiny_model(), "--num-cores", cores, *SHAPE, *FEW * (cores != 2), env=env
    ) as server:
        tokens = server.generate(prompt, max_new_tokens=12).json()["details"]["tokens"]
        log = server.output()
    assert_greedy(
        tiny_model(), Vocabulary.load(tiny_model()).encode(prompt), [(t["id"], t["logprob"]) for t in tokens]
    )
    for words in ("through libnrt", "the fullest core holds 3.0 GiB", "agree with the reference answers"):
        assert words in log


@pytest.mark.slow
def test_replicas_have_cores_and_a_port_of_their_own_also_after_a_restart(stand_in_sdk, tiny_model, tmp_path):
    env = {**stand_in_sdk.environment(tmp_path), "NEURON_RT_ROOT_COMM_ID": "localhost:62182"}
    with serving("--model-id", tiny_model(), "--replicas", 2, *SHAPE, *FEW, env=env) as server:
        server.replica(1).kill()
        server.wait_for_log("is serving again")
        assert server.generate("Once", max_new_tokens=2).status_code == 200
        log = server.output()
    cores, ports = zip(*re.findall(r"nrt_init on (\S+) meeting at (\S+)", log), strict=True)
    assert sorted(cores) == ["0-1", "2-3", "2-3"] and len({*ports, "localhost:62182"}) == 4
    assert log.count("Computing the reference answers on the host...") == 1


@pytest.mark.slow
def test_verify_needs_no_model_and_reports_what_a_bug_needs(stand_in_sdk, tmp_path):
    env = {**stand_in_sdk.environment(tmp_path), "NEURON_CC_FLAGS": "-O1", "HF_HUB_OFFLINE": "1"}
    shape = "--num-cores", 2, "--few-graphs", "--max-batch-size", 1, "--max-batch-total-tokens", 1024
    done = run_command("verify", "--json", *shape, env=env)

    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["route"]) == (0, "match", "libnrt"), done.stderr
    assert (report["model"]["id"], report["settings"]["compiler_flags"]) == ("the tiny model", "-O1")
    versions = [report["versions"][name] for name in ("neuronx-cc", "runtime", "driver", "torch-neuronx")]
    assert versions == ["2.27.5334.0", "2.34.10.0", "2.30.2.0", None]
    assert report["memory_bytes"] == 3 << 30 and report["step_ms"] > 0
    assert report["compile_seconds"] == pytest.approx(
        sum(each["compile_seconds"] for each in report["graphs"])
    )
    assert str(tmp_path) not in done.stdout


def test_verify_reports_a_graph_that_does_not_compile_with_no_path_or_secret(
    stand_in_sdk, tiny_model, tmp_path
):
    root = tmp_path / "ada's files"
    words = f"[NCC_EVRF007] at {root}/cache/x.hlo and /opt/ada/y.py with hf_sesame from s3://ada/z"
    env = {**stand_in_sdk.environment(root), "STAND_IN_CC_FAILS": f"trunk: {words}", "HF_TOKEN": "hf_sesame"}
    done = run_command("verify", "--model-id", tiny_model(), *SHAPE, env=env)

    assert "The engine failed in trunk-50x1-2" in done.stdout
    assert (done.returncode, done.stdout.splitlines()[-1][:17]) == (1, "Verdict: failure."), done.stderr
    for shown in (
        "neuronx-cc 2.27.5334.0",
        "max_batch_size 2",
        "limit of instructions on the graph trunk-50x1-2",
    ):
        assert shown in done.stdout
    for private in ("ada", "sesame", str(tiny_model().parent)):
        assert private not in done.stdout.replace("adapter", "")


def test_adapters_are_rewritten_on_every_core(libnrt, tiny_model):
    room = {"max_loras": 3, "max_lora_rank": 8, "shortlist": False}
    rearrange(load(tiny_model(), num_cores=2, lora_adapters=widest(tiny_model()), **room), tiny_model())


def test_a_core_that_is_full_at_the_fifth_graph_leaves_four_on_every_core(libnrt, tiny_model, monkeypatch):
    monkeypatch.setenv("STAND_IN_NRT_FULL_AT", "5")
    with native.no_collection():  # the memory is needed at once
        backend = load(tiny_model(), num_cores=2)
        models, tensors = libnrt("models"), libnrt("tensors")
    gc.collect()
    assert (models, tensors) == (2 * 4, libnrt("tensors"))
    driver = Driver(backend, tiny_model())
    driver.forward(driver.piece(0, 20), driver.piece(1, 3))
    driver.forward(driver.step(0), driver.step(1))
    driver.verify()


def test_cores_that_wait_for_one_that_failed_end_the_start(libnrt, tiny_model):
    os.environ.update(STAND_IN_NRT_FULL_AT="5", STAND_IN_NRT_ALONE="1")
    with pytest.raises(
        SetupError, match="graph head-1x1-64 failed.*core 1.*status=4.*still wait.*--few-graphs"
    ):
        load(tiny_model(), num_cores=2, device_timeout=0.5)


def test_a_graph_that_finds_no_room_at_its_first_run_is_left_out_too(libnrt, tiny_model):
    os.environ["STAND_IN_NRT_NO_RUN"] = "5"
    assert [shape.kind for shape in load(tiny_model()).calls.device.absent] == ["head"]


def test_cores_that_such_a_run_has_put_out_of_step_end_the_start(libnrt, tiny_model):
    os.environ["STAND_IN_NRT_NO_RUN"] = "5"
    with pytest.raises(SetupError, match="graph head-1x1-64 failed.*status=4.*waited in vain.*--few-graphs"):
        load(tiny_model(), num_cores=2)


def test_a_runtime_that_is_missing_is_named_before_the_command_compiles(stand_in_sdk, tiny_model, tmp_path):
    env = {**stand_in_sdk.environment(tmp_path), "LD_LIBRARY_PATH": clean_environment()["LD_LIBRARY_PATH"]}
    done = run_command("verify", "--model-id", tiny_model(), env=env)
    assert (done.returncode, done.stdout) == (1, "")
    assert "aws-neuronx-runtime-lib" in done.stderr.splitlines()[-1] and "Compiling" not in done.stderr


def test_a_nan_that_the_runtime_reports_fails_only_its_own_request(libnrt, tiny_model, tmp_path):
    sound = tiny_model(tie_word_embeddings=False)
    spoilt = edited_copy(
        sound, tmp_path / "nan", None, lambda w: w["model.embed_tokens.weight"][7].fill_(math.nan)
    )
    backend = load(spoilt, num_cores=2)

    bad, good = backend.forward(native.firsts(backend, 7, 9))

    assert np.isnan(bad).all() and gap(sound, [9], good) < 1e-3


def test_a_runtime_that_does_not_start_is_explained(libnrt, tiny_model, monkeypatch):
    monkeypatch.setenv("STAND_IN_NRT_INIT", "4")
    with pytest.raises(
        SetupError, match="could not claim 2 cores.*nrt_init failed with status=4 NRT_RESOURCE"
    ):
        load(tiny_model(), num_cores=2)


def test_a_neff_that_the_runtime_refuses_is_named(libnrt, tiny_model, tmp_path):
    config, spec = native.settings(tiny_model(), **native.FEWEST_GRAPHS)
    compile_graphs(config, spec, tmp_path, 2, lambda *_: None)  # by the emulator
    with pytest.raises(NeffMismatch, match="graph trunk-28x16-16 failed.*cannot load a NEFF.*status=2"):
        load(tiny_model(), compiled_dir=str(tmp_path))


def test_a_library_that_is_absent_or_lacks_a_function_is_refused_before_compiling(
    libnrt, tiny_model, monkeypatch
):
    monkeypatch.setattr(neuronx_cc, "_compile", None)
    monkeypatch.setitem(DECLARATIONS, "nrt_unheard_of", ("void",))
    with pytest.raises(SetupError, match="lacks nrt_unheard_of"):
        load(tiny_model())
    monkeypatch.setattr(libnrt_api, "LIBNRT", "libnrt.so.0")
    with pytest.raises(SetupError, match="cannot be loaded.*libnrt.so.0.*aws-neuronx-runtime-lib"):
        load(tiny_model())


def test_the_stand_in_holds_a_caller_to_the_documented_order_sizes_and_statuses(libnrt, monkeypatch):
    def status_of(function, *arguments):
        with pytest.raises(NrtError) as failure:
            function(*arguments)
        return STATUSES[failure.value.status]

    api, handle = Api(), byref(c_void_p())
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "1")
    os.environ.pop("NEURON_RT_ROOT_COMM_ID", None)
    assert status_of(api.nrt_tensor_allocate, 0, 0, 8, b"early", handle) == "NRT_UNINITIALIZED"
    runtime = Libnrt(api, 1, 60)
    x, y, long = (runtime.upload([torch.zeros(size)]) for size in (2, 2, 3))

    assert runtime.load(DOUBLE, [x], [y], [x], [y])([torch.tensor([1.0, 2.0])], 1)[0].tolist() == [2, 4]
    assert status_of(Libnrt, api, 1, 60) == "NRT_FAILURE"
    assert status_of(api.nrt_tensor_write, x.tensors[0], bytes(9), 0, 9) == "NRT_INVALID"
    assert status_of(runtime.first_rows, x, 3) == "NRT_INVALID"
    assert status_of(api.nrt_load, DOUBLE, len(DOUBLE), 1, -1, handle) == "NRT_LOAD_NOT_ENOUGH_NC"
    assert status_of(api.nrt_load_collectives, DOUBLE, len(DOUBLE), 0, -1, 0, 1, handle) == "NRT_FAILURE"
    for inputs, outputs in (([long], [y]), ([x], [])):
        assert status_of(runtime.load(DOUBLE, inputs, outputs, [], []), [], 0) == "NRT_EXEC_BAD_INPUT"
    with pytest.raises(ValueError, match=r"inputs of \[8\] bytes"):
        runtime.load(DOUBLE, [x], [y], [x], [y])([torch.zeros(1)], 0)


def test_our_declarations_and_the_stand_in_agree_with_the_sdks_headers(tmp_path):
    headers = ["-fsyntax-only", "-I", peer(NEURON_SDK) / "src/libnrt/include"]

    def compile_declarations(declarations):
        numbers = CONSTANTS | {name: number for number, name in STATUSES.items()}
        types = {name for each in declarations.values() for name in each if "*" not in name} - {"void"}
        sizes = {f"sizeof({name})": np.dtype(libnrt_api._ctype(name)).itemsize for name in types}
        lines = [
            "#include <nrt/nrt.h>",
            *(
                f"{result} (*as_{name})({', '.join(rest)}) = {name};"
                for name, (result, *rest) in declarations.items()
            ),
            *(f'_Static_assert({left} == {right}, "{left}");' for left, right in (numbers | sizes).items()),
        ]
        (tmp_path / "ours.c").write_text("\n".join(lines))
        compile_c(*headers, tmp_path / "ours.c")

    compile_declarations(DECLARATIONS)
    compile_c(*headers, "-DWITH_SDK_HEADERS", HERE / "libnrt.c")
    with pytest.raises(AssertionError, match="incompatible"):
        compile_declarations(
            {"nrt_tensor_read": ("NRT_STATUS", "const nrt_tensor_t *", "void *", "int", "int")}
        )
