"""The pool, its block and the requests at once: on each engine, alone and beside an export."""

import json
import re

import pytest

from launcher.commands.doctor import doctor
from launcher.plan.planner import Planner
from shard.artifact.manifest import MANIFEST
from tests.artifact.pin_exports import EXPORTS
from tests.support.checkpoints import LLAMA_2_7B, assert_says, config_only, edit_json
from tests.support.published import GEMMA_3_27B, LLAMA_3_1_8B, LLAMA_3_3_70B
from tests.support.settings import refusal_of, settings_of

FLAGS = ("--max-batch-size", "--max-total-tokens", "--max-batch-total-tokens", "--block-size")
NAMES = [flag[2:].replace("-", "_") for flag in FLAGS]
REQUESTS, LENGTH, POOL, BLOCK = FLAGS
DEVICE = "--backend neuron"
LIBRARY, NATIVE = (f"{DEVICE} --neuron-engine {engine}" for engine in ("library", "native"))
CPU, EMULATOR = "--backend cpu", "--emulate --neuron-engine native"
SMALL_LLAMA = LLAMA_2_7B | {"num_hidden_layers": 2}
UNPAGED = SMALL_LLAMA | {"model_type": "mixtral", "hidden_act": "gelu"}  # on the CPU, transformers serves it


@pytest.fixture
def asking(machine, tmp_path):
    machine.become("inf2.8xlarge")

    def ask(model, flags="", instance=None, **environ):
        model = config_only(tmp_path / "model", model) if isinstance(model, dict) else model
        return settings_of("--model-id", str(model), *flags.split(), **environ).options(
            instance_type=instance
        )

    return ask


@pytest.fixture
def checked(asking, monkeypatch):
    # Trying the runtime takes a process.
    monkeypatch.setattr("launcher.plan.sdk.run_child", lambda *_: None)
    return lambda *args, purpose="doctor", **more: Planner(asking(*args, **more), purpose)


def shape(made):
    return tuple(getattr(made.config, name) for name in NAMES)


def flags_for(values):
    return " ".join(f"{flag} {value}" for flag, value in zip(FLAGS, values, strict=True) if value)


@pytest.mark.parametrize(
    ("where", "given", "engine", "expected"),
    [
        (CPU, (0, 0, 0, 0), "cpu", (4, 2048, 8192, 32)),
        (CPU, (8, 0, 8192, 0), "cpu", (8, 2048, 8192, 32)),
        (CPU, (0, 0, 1000, 0), "cpu", (4, 1000, 1024, 32)),
        (CPU, (0, 1024, 8192, 16), "cpu", (8, 1024, 8192, 16)),
        (EMULATOR, (2, 100, 0, 0), "native", (2, 100, 256, 128)),
        (EMULATOR, (0, 100, 150, 8), "native", (4, 100, 152, 8)),
        (DEVICE, (0, 4096, 8192, 0), "library", (2, 4096, 0, 0)),
        (DEVICE, (8, 0, 8192, 0), "library", (8, 1024, 0, 0)),
        (DEVICE, (4, 2048, 8192, 0), "library", (4, 2048, 0, 0)),
        (DEVICE, (0, 2048, 5000, 0), "library", (2, 2048, 0, 0)),
        (DEVICE, (4, 4096, 8192, 0), "native", (4, 4096, 8192, 128)),
        (DEVICE, (1, 64, 0, 32), "native", (1, 64, 8192, 32)),
        (NATIVE, (0, 0, 4096, 0), "native", (8, 2048, 4096, 128)),
    ],
    ids=str,
)
def test_what_is_left_out_follows_from_the_rest(where, given, engine, expected, checked):
    made = checked(SMALL_LLAMA, f"{where} {flags_for(given)}")

    assert (made.failures, made.findings["limits"].status) == ([], "ok")
    assert (made.config.engine, shape(made)) == (engine, expected)


def test_tgis_variables_ask_for_a_pool_too(checked):
    made = checked(SMALL_LLAMA, MAX_BATCH_SIZE="4", MAX_INPUT_LENGTH="3000", MAX_BATCH_TOTAL_TOKENS="8192")

    assert shape(made) == (4, 4024, 8192, 128)
    assert made.origins["neuron_engine"] == "auto: only it honours MAX_BATCH_TOTAL_TOKENS"


@pytest.mark.parametrize(
    ("model", "where", "given", "words"),
    [
        (
            SMALL_LLAMA,
            LIBRARY,
            (4, 4096, 8192, 0),
            [f"{POOL} (8192) has no", "or use --neuron-engine native"],
        ),
        (SMALL_LLAMA, DEVICE, (4, 0, 9000, 0), [f"{POOL} (9000) has no effect", "8192 tokens in all"]),
        (SMALL_LLAMA, LIBRARY, (0, 0, 0, 16), [f"cannot honour {BLOCK}"]),
        (UNPAGED, CPU, (4, 4096, 8192, 16), [f"(8192) and {BLOCK} have no effect", "leave them unset."]),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else str(value),
)
def test_an_engine_with_slots_says_what_has_no_effect(model, where, given, words, checked):
    made = checked(model, f"{where} {flags_for(given)}")
    warnings = [str(each) for each in made.findings.values() if each.status == "warn"]

    assert (made.failures, shape(made)[2:]) == ([], (0, 0))
    assert_says("\n".join(warnings), *words)


@pytest.mark.parametrize(("model", "flag"), [(SMALL_LLAMA, POOL), (UNPAGED, REQUESTS)], ids=["pool", "slots"])
def test_a_small_host_is_told_of_the_setting_that_sizes_its_cache(model, flag, checked, machine):
    machine.set_memory(64, available=1)

    assert checked(model, CPU).findings["host memory"].fix.endswith(f"a smaller {flag}.")


def test_spare_room_that_the_host_could_never_hold_is_refused(checked):
    [failure] = checked(SMALL_LLAMA, f"{CPU} {REQUESTS} 4 {POOL} 2000000000").failures

    assert_says(str(failure), "The pool does not fit in host memory", f"lower {POOL}; with 8192,")


@pytest.mark.parametrize("wrong", ["1", "24", "2048", "auto"])
def test_a_block_is_a_power_of_two(wrong):
    assert "a power of two from 2 to 1024" in refusal_of(NEURON_SHARD_BLOCK_SIZE=wrong)


@pytest.mark.parametrize(
    ("model", "flags", "origins"),
    [
        (
            SMALL_LLAMA,
            CPU,
            ("the default", "the default", "max_batch_size x max_total", "the default for cpu"),
        ),
        (SMALL_LLAMA, f"{CPU} {POOL} 1000 {BLOCK} 16", ("the default", POOL, f"{POOL}, rounded up", BLOCK)),
        (SMALL_LLAMA, f"{LIBRARY} {POOL} 4096", (f"{POOL} / max", "the default", "the engine", "the engine")),
        (
            LLAMA_3_1_8B,
            NATIVE,
            ("the cost model", "the default", "the device memory", "the default for native"),
        ),
        (SMALL_LLAMA, f"{NATIVE} {REQUESTS} 1", (REQUESTS, "the default", "the most that is", "the default")),
        (LLAMA_3_3_70B, NATIVE, ("the cost model", "the default", "max_total_tokens, as no", "the default")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doctors_json_has_the_true_origins(model, flags, origins, asking, checked, capsys):
    doctor(asking(model, flags), as_json=True)
    plan = json.loads(capsys.readouterr().out)["plan"]

    assert (
        tuple(plan[name]["origin"][: len(start)] for name, start in zip(NAMES, origins, strict=True))
        == origins
    )


@pytest.mark.parametrize(
    ("model", "cores", "chats"),
    [(LLAMA_3_1_8B, 2, 8), (LLAMA_3_1_8B, 8, 76), (GEMMA_3_27B, 8, 32)],
    ids=["8b", "8b-wide", "27b"],
)
def test_the_default_pool_holds_long_chats_and_is_the_last_with_headroom(model, cores, chats, checked):
    def sized(more):
        return checked(model, f"{NATIVE} --num-cores {cores} {LENGTH} 32768 {more}", "inf2.24xlarge")

    made = sized(f"{REQUESTS} {chats}" if chats > 64 else "")
    requests, _, pool, block = shape(made)
    assert min(requests, pool // 8192) >= chats and made.findings["device memory"].status == "ok"
    assert f"for each of {min(requests, pool // 8192)} chats" in made.findings["speed"].detail

    tight = sized(f"{REQUESTS} {requests} {POOL} {pool + block}").findings["device memory"]
    assert tight.status == "warn" and tight.fix.startswith(f"use {POOL} {pool},")


def test_a_pool_that_is_too_large_costs_no_requests_and_its_fix_gives_the_default(checked):
    default, refused = (checked(LLAMA_3_1_8B, f"{NATIVE} {more}") for more in ("", f"{POOL} 500000"))
    advised = re.match(r"use (\S+ \d+),", refused.failures[0].fix)[1]

    assert default.config.max_batch_size == refused.config.max_batch_size == 64
    assert shape(checked(LLAMA_3_1_8B, f"{NATIVE} {advised}")) == shape(default)


def test_an_optimum_export_keeps_its_neffs_beside_a_small_pool(checked, tmp_path):
    def beside(family):
        folder = config_only(tmp_path / family, SMALL_LLAMA | {"model_type": family})
        config_only(folder / "checkpoint", SMALL_LLAMA | {"model_type": family})
        (folder / "checkpoint/model.safetensors").touch()
        (folder / "compiled").mkdir()
        (folder / "compiled/0.neff").touch()
        section = {"batch_size": 4, "sequence_length": 64, "num_cores": 2, "auto_cast_type": "bf16"}
        edit_json(folder / "config.json", neuron=section | {"compiler_version": "2.16.372.0+4a9b2326"})
        return checked(folder, f"{POOL} 128")

    kept, moved = beside("mistral"), beside("llama")
    assert kept.config.optimum_graphs and "(128) has no effect" in kept.findings["limits"].detail
    assert shape(moved) == (4, 64, 128, 128) and "block_size" not in moved.findings["optimum export"].detail


def test_an_encoder_has_no_pool_and_says_so(checked, logs):
    made = checked(EXPORTS / "807a4c4/encoder-bert", f"--emulate {POOL} 4096 {BLOCK} 16")

    assert (made.failures, shape(made)[2:]) == ([], (0, 0))
    assert_says("\n".join(logs), f"Ignoring {POOL}", BLOCK)


def test_a_library_artifact_keeps_its_slots(checked, exported):
    artifact = exported(max_batch_size=4, max_total_tokens=64)
    whole, small = (checked(artifact, MAX_BATCH_TOTAL_TOKENS=tokens) for tokens in ("256", "128"))

    assert whole.failures == small.failures == [] and whole.findings["limits"].status == "ok"
    assert_says(str(small.findings["limits"]), "(128) has no effect", "export it again with --neuron-engine")


def test_a_native_artifact_supplies_its_pool_and_serves_beside_any_other(checked, exported, monkeypatch):
    monkeypatch.setattr("launcher.plan.compile_cache._compile", lambda _, to, __: (to / "0.neff").touch())
    sizes = {"max_batch_size": 4, "max_total_tokens": 64, "max_batch_total_tokens": 100, "block_size": 16}
    artifact = exported(neuron_engine="native", given={"check_answers": False}, **sizes)

    def served(flags):
        made = checked(artifact, flags)
        assert made.failures == []
        return made

    assert shape(served("")) == shape(served(f"{POOL} 100")) == (4, 64, 112, 16)
    assert served("").origins["max_batch_total_tokens"] == f"the artifact's {MANIFEST}"
    smaller, whole = served(f"{POOL} 64"), served(f"{POOL} 256")
    assert shape(smaller)[2] == 64 and "(112 tokens)" in smaller.findings["device memory"].detail
    assert shape(whole)[2] == 112 and "(256) has no effect" in whole.findings["pool"].detail
    assert_says(
        checked(artifact, f"{BLOCK} 32").failures[0].detail, f"block_size is 32 (from {BLOCK}) and 16"
    )
    assert [shape(served(f"{CPU} {more}"))[2:] for more in ("", f"{REQUESTS} 1")] == [(128, 32), (64, 32)]

    def again(flags):
        return shape(checked(artifact, flags, purpose="export"))[2]

    assert [again(flags) for flags in ("", "--no-shortlist", f"{POOL} 256")] == [112, 112, 256]
    # Other graphs leave other room.
    others = ("--max-loras 2 --max-lora-rank 4", "--quantize int8", "--speculate 1", f"{BLOCK} 32")
    assert {again(flags) for flags in others} == {128 * 4 * 64}
    assert shape(checked(artifact, LIBRARY, purpose="export")) == (4, 64, 0, 0)
