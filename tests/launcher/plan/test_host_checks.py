"""Packages, device, driver, cores and memory, on made-up machines."""

import pytest

from launcher.plan.sdk import LAST_SUPPORTED, OLDEST, RELEASES, numbers
from tests.support.checkpoints import (
    LLAMA_2_7B,
    LLAMA_2_13B,
    assert_says,
    config_only,
    finding,
    plan,
    planner,
    refusal,
)
from tests.support.hosts import GIB

ONE_SET = (
    "pip install --extra-index-url https://pip.repos.neuron.amazonaws.com 'transformers-neuronx==0.13.1216' "
    "'neuronx-cc==2.20.9961.0' 'libneuronxla==2.2.8201.0' 'torch-neuronx==2.7.0.2.9.9357'"
)


@pytest.fixture
def llama_7b(tmp_path):
    return config_only(tmp_path / "7b", LLAMA_2_7B)


WITH_LIBRARY = [release for release in RELEASES if release.versions["transformers-neuronx"]]


@pytest.mark.parametrize("release", WITH_LIBRARY, ids=lambda release: release.sdk)
def test_each_sdk_release_is_recognised(release, inf2):
    versions = {name: choices[-1] for name, choices in release.versions.items()}
    inf2.install(versions | {"torch": ".".join(versions["torch-neuronx"].split(".")[:3])})

    if numbers(release.sdk) < numbers(OLDEST):
        assert_says(finding("packages"), f"fail: Neuron SDK {release.series} is older than {OLDEST}", ONE_SET)
    elif numbers(release.sdk) > numbers(LAST_SUPPORTED):
        assert_says(finding("packages"), "warn: AWS does not support transformers-neuronx", ONE_SET)
    else:
        assert_says(finding("packages"), "ok: Neuron SDK", release.sdk)


@pytest.mark.parametrize(
    ("versions", "words"),
    [
        ({"transformers-neuronx": "0.1", "torch-neuronx": "1.0"}, "placeholders are installed instead"),
        ({"neuronx-cc": "1.0.post1"}, "AWS's packages: neuronx-cc 1.0.post1"),
        ({"neuronx-cc": "2.22.12471.0"}, "neuronx-cc 2.22.12471.0 is from SDK 2.27.0"),
        ({"neuronx-cc": "2.30.1.0"}, "from an SDK after 2.32.0"),
        ({"libneuronxla": "2.2.4410.0"}, "libneuronxla 2.2.4410.0 is from SDK 2.24.0 to 2.24.1"),
        ({"torch": "2.9.0"}, "is built for torch 2.7, and torch 2.9.0 is installed"),
        ({"torch-neuronx": "2.10.0.2.9.9357"}, "is built for torch 2.10, and"),
    ],
)
def test_a_broken_sdk_is_named_and_never_leads_back_to_the_cpu(versions, words, inf2, tiny_model):
    inf2.install(versions)

    assert_says(refusal(tiny_model()), words, ONE_SET)


def test_a_version_that_we_do_not_know_is_only_a_warning(inf2):
    inf2.install({"neuronx-cc": "2.20.9999.0"})

    assert_says(finding("packages"), "warn: not every version is in our table")


@pytest.mark.parametrize(
    ("driver", "words"),
    [
        (
            "2.10.11.0",
            ["fail", "2.10.11.0 is too old", "InferenceAmiVersion=al2-ami-sagemaker-inference-neuron-2"],
        ),
        ("2.16.7.0", ["warn", "InferenceAmiVersion"]),
        ("2.19.64.0", ["ok: 2.19.64.0"]),
        ("2.29.0.0", ["fail", "needs runtime 2.33", "SDK 2.32", "driver 2.23"]),
        ("2.30.2.0", ["warn", "may not start"]),
        ("", ["warn", "version is unknown"]),
    ],
)
def test_a_driver_that_is_too_old_or_too_new_is_named(driver, words, machine):
    machine.become(driver=driver)

    assert_says(finding("driver"), *words)


@pytest.mark.parametrize("release", RELEASES[len(WITH_LIBRARY) :], ids=lambda release: release.sdk)
def test_the_native_engine_needs_only_the_compiler_of_a_later_sdk(release, machine):
    machine.install({"neuronx-cc": release.versions["neuronx-cc"][0]})
    assert_says(finding("packages", backend="neuron"), f"ok: Neuron SDK {release.sdk}, through libnrt")
    asked = {"neuron_runtime": "torch-neuronx"}
    assert_says(finding("packages", backend="neuron", given=asked), "there is no libneuronxla, torch-neuronx")


def test_libnrt_is_the_way_past_a_broken_torch_neuronx_and_no_way_for_the_emulator(inf2, tiny_model):
    inf2.install({"torch": "2.9.0"})
    libnrt = {"given": {"neuron_runtime": "libnrt"}}
    assert_says(
        finding("packages", neuron_engine="native"), "fail", "built for torch 2.7", "neuronx-cc==2.27"
    )
    findings = planner(tiny_model(), "serve", **libnrt).findings
    assert_says(str(findings["engine"]), "native (auto: only it honours --neuron-runtime")
    assert str(findings["packages"]) == "Neuron SDK 2.25.0, through libnrt"
    assert_says(refusal(tiny_model(), emulate=True, **libnrt), "the emulator stands in for torch-neuronx")


@pytest.mark.parametrize(
    ("driver", "runtime", "status"),
    [("2.18.1.0", "2.32.31.0", "fail"), ("2.26.5.0", "2.34.10.0", "warn"), ("2.30.2.0", "2.34.10.0", "ok")],
)
def test_a_new_runtime_needs_a_new_driver(driver, runtime, status, machine):
    machine.become(driver=driver)
    machine.write(f"opt/aws/neuron/lib/libnrt.so.{runtime}")
    assert finding("driver").startswith(status)


@pytest.mark.parametrize(("numbers", "status"), [((9, 10), "ok"), ((0, 2), "warn")])
def test_devices_that_are_not_neighbours_get_a_warning(numbers, status, machine):
    machine.become("inf2.48xlarge", devices=0)
    for number in numbers:
        machine.write(f"dev/neuron{number}")
    assert finding("device").startswith(status)


def test_several_cores_need_the_library_for_collectives(inf2, tiny_model):
    inf2.write("opt/aws/neuron/lib/libnrt.so.2.27.23.0")
    assert_says(finding("collectives", tiny_model()), "warn", "aws-neuronx-collectives")
    assert "collectives" not in planner(tiny_model(), num_cores=1).findings
    inf2.write("opt/aws/neuron/lib/libnccom.so.2")
    assert "collectives" not in planner(tiny_model()).findings


def test_turning_off_what_is_not_there_is_not_ignored(inf2, tiny_model):
    off = {"given": {"shortlist": False}}
    assert_says(finding("engine", tiny_model(), **off), "warn: library", "no shortlist head")
    assert_says(finding("back end", tiny_model(), backend="cpu", **off), "--shortlist has no meaning")


def test_auto_follows_the_device(machine, tiny_model):
    assert planner(tiny_model()).config.backend == "cpu"
    machine.become(devices=0)
    assert_says(finding("device"), "warn: this is inf2.xlarge", "--device /dev/neuron0")
    assert_says(refusal(tiny_model(), backend="neuron"), "there is no /dev/neuron device", "--emulate")
    machine.become()
    assert (planner(tiny_model()).config.backend, planner(tiny_model()).config.emulate) == ("neuron", False)


def test_an_older_or_newer_chip_is_refused(machine, tiny_model):
    machine.become("inf1.xlarge")

    assert_says(refusal(tiny_model()), "This host is inf1.xlarge", "only for Inf2 and Trn1")


def test_more_cores_than_exist_names_those_visible_and_the_instances_that_fit(inf2, tiny_model):
    message = refusal(tiny_model(), num_cores=8, origins={"num_cores": "HF_NUM_CORES"})

    assert_says(message, "8 cores (HF_NUM_CORES), and 2 are visible", "inf2.24xlarge, inf2.48xlarge, trn1.32")
    assert "inf2.8xlarge" not in message


def test_a_core_count_that_compiles_but_cannot_load_is_refused(machine, llama_7b):
    def cores(count, instance_type):
        return finding("cores", llama_7b, num_cores=count, instance_type=instance_type)

    assert_says(cores(24, "trn1.32xlarge"), "fail", "cannot be loaded on trn1", "trn1 takes 1, 2, 8, 16, 32")
    assert_says(cores(3, "inf2.48xlarge"), "fail", "inf2 takes 1, 2, 4, 8, 24")
    assert_says(cores(12, "inf2.24xlarge"), "warn", "AWS does not list that count")
    assert cores(24, "inf2.48xlarge").startswith("ok")


@pytest.mark.parametrize(
    ("name", "value", "cores"),
    [
        ("NEURON_RT_VISIBLE_CORES", "4-7", 4),
        ("NEURON_RT_VISIBLE_CORES", "2,3", 2),
        ("NEURON_RT_NUM_CORES", "8", 8),
    ],
)
def test_a_replica_plans_for_its_own_range_of_cores(name, value, cores, machine, llama_7b, monkeypatch):
    machine.become("inf2.24xlarge", devices=6)
    assert planner(llama_7b).config.num_cores == 12
    monkeypatch.setenv(name, value)

    assert planner(llama_7b).config.num_cores == cores
    assert_says(finding("cores", llama_7b, num_cores=12), f"{cores} are visible", f"{name}={value}")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("0-3", "asks for 4 cores, and this host has 2"),
        ("all", "a range such as 0-1"),
        ("1-0", "a range such as 0-1"),
        ("0,2", "consecutive"),
        ("1,1", "consecutive"),
    ],
)
def test_a_range_that_the_host_lacks_is_refused(value, words, inf2, tiny_model, monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", value)

    assert_says(refusal(tiny_model()), f"NEURON_RT_VISIBLE_CORES={value}", words)


@pytest.mark.parametrize(
    ("name", "value"), [("VISIBLE_CORES", "2,3"), ("VISIBLE_CORES", '"22-23"'), ("NUM_CORES", "0")]
)
def test_a_container_with_one_of_its_hosts_devices_uses_both_cores(
    name, value, machine, llama_7b, monkeypatch
):
    machine.become("inf2.48xlarge", devices=0)
    machine.write("dev/neuron1")
    monkeypatch.setenv(f"NEURON_RT_{name}", value)
    made = planner(llama_7b)

    assert (made.failures, made.config.num_cores) == ([], 2)


def test_device_memory_is_refused_with_the_largest_batch_size_that_fits(inf2, llama_7b):
    def memory(size):
        return finding("device memory", llama_7b, max_batch_size=size, max_total_tokens=4096)

    # 12.3 GiB of weights and 2 GiB a slot fill 32 GiB at 9 slots. With 3 GiB for the rest, 90% of it at 6.
    assert_says(memory(16), "fail", "KV cache 32.0 GiB (16 x 4096 tokens)", "would fit is 6", "--num-cores 4")
    assert memory(10).startswith("fail")
    assert_says(memory(9), "warn", "10 graphs 1.8 GiB", "likely to fail", "use --max-batch-size 6")
    assert_says(memory(7), "warn", "leaves little room", "use --few-graphs")
    assert_says(memory(2), "ok", "would fit is 6", "full at 9")


def test_int8_halves_the_weights_and_is_suggested_only_where_it_works(inf2, tmp_path):
    shape = {"max_batch_size": 4, "max_total_tokens": 4096}
    llama = config_only(tmp_path / "13b", LLAMA_2_13B)
    mixtral = config_only(tmp_path / "8x13b", LLAMA_2_13B | {"model_type": "mixtral"})

    assert_says(finding("device memory", llama, **shape), "weights 23.9 GiB", "--quantize int8")
    assert_says(finding("device memory", llama, quantize="int8", **shape), "ok: weights 12.0 GiB")
    assert_says(message := finding("device memory", mixtral, **shape), "no batch size would fit")
    assert "use --quantize int8" not in message


@pytest.mark.parametrize(
    ("membership", "limit"),
    [
        ("0::/", "memory.max"),
        ("0::/pods/ours", "pods/memory.max"),
        ("4:memory:/docker/ours", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_containers_memory_limit_counts(membership, limit, inf2, llama_7b):
    assert finding("host memory", llama_7b).startswith("ok")
    inf2.write("proc/self/cgroup", membership)
    inf2.write(f"sys/fs/cgroup/{limit}", 8 * GIB)

    assert_says(
        finding("host memory", llama_7b),
        "fail: There is too little host memory to compile",
        "this container's cgroup has 8.0 GiB",
        "neuron-shard export",
    )
    assert_says(
        finding("host memory", llama_7b, backend="cpu"), "fail: The model does not fit in host memory"
    )


def test_swap_lets_a_small_host_compile(inf2, llama_7b):
    inf2.write("proc/meminfo", f"MemTotal: {8 << 20} kB\nSwapTotal: {64 << 20} kB")

    assert finding("host memory", llama_7b).startswith("warn: compiling holds 12.6 GiB")


def test_settings_for_neuron_are_not_silently_dropped_on_the_cpu(machine, tiny_model, logs):
    assert_says(refusal(tiny_model(), quantize="int8"), "--quantize is for the Neuron back end")
    assert_says(refusal(tiny_model(), backend="cpu", emulate=True), "--backend is cpu, and --emulate")
    plan(tiny_model(), num_cores=2)
    assert_says("\n".join(logs), "--num-cores has no meaning there")
