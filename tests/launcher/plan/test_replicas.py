"""--replicas: the count, each replica's cores, and the memory of them all."""

import pytest

from launcher.plan.planner import Planner
from launcher.plan.preparation import prepare
from launcher.settings.flags import Typed
from launcher.settings.resolve import resolve
from launcher.settings.setting import Group
from shard.types import SetupError
from tests.support.checkpoints import assert_says, config_only, finding, plan, planner
from tests.support.published import LLAMA_3_1_8B, LLAMA_3_3_70B
from tests.support.servers import run_command
from tests.support.settings import refusal_of, settings_of


@pytest.fixture
def llama(machine, tmp_path):
    return config_only(tmp_path / "8b", LLAMA_3_1_8B)


@pytest.mark.parametrize(
    ("instance", "fields", "replicas", "cores"),
    [
        ("inf2.48xlarge", {"replicas": 3}, 3, 8),
        ("inf2.48xlarge", {"replicas": 5}, 5, 4),
        ("inf2.48xlarge", {"replicas": "auto"}, 12, 2),
        ("inf2.48xlarge", {"replicas": "auto", "num_cores": 8}, 3, 8),
        ("inf2.48xlarge", {"replicas": "auto", "max_batch_size": 128}, 6, 4),
        ("inf2.24xlarge", {"replicas": "auto", "num_cores": 8}, 1, 8),
        ("trn1.32xlarge", {"replicas": 8}, 8, 2),  # Trn1 cannot load 4
        ("inf2.8xlarge", {"replicas": "auto"}, 1, 2),
    ],
)
def test_the_cores_are_shared_out(llama, instance, fields, replicas, cores):
    made = planner(llama, instance_type=instance, **fields)

    assert (made.failures, made.replicas, made.config.num_cores) == ([], replicas, cores)
    assert made.findings["replicas"].detail.startswith(f"{replicas} (from --replicas)")


def test_more_replicas_than_the_cores_hold_are_refused(llama):
    found = finding("cores", llama, instance_type="inf2.24xlarge", replicas=4, num_cores=4)
    assert_says(found, "fail", "need 16 cores", "12 are visible", "set --replicas to 3")
    assert_says(finding("cores", llama, instance_type="inf2.xlarge", replicas=3), "fail", "need 3 cores")
    assert_says(
        finding("cores", instance_type="inf2.xlarge", replicas=2, num_cores=2), "fail", "need 4 cores"
    )


def test_the_advice_for_device_memory_counts_every_replica(machine, tmp_path):
    model = config_only(tmp_path / "70b", LLAMA_3_3_70B)
    fix = planner(model, instance_type="inf2.48xlarge", replicas=6).findings["device memory"].fix

    assert "--replicas 1" in fix and "--num-cores" not in fix
    assert planner(model, instance_type="inf2.48xlarge", replicas=1).findings["device memory"].status == "ok"


@pytest.mark.parametrize(("gib", "replicas", "in_turn"), [(768, 12, False), (64, 12, True), (24, 4, True)])
def test_host_memory_decides_the_loading_and_bounds_auto(llama, machine, gib, replicas, in_turn):
    machine.become("inf2.48xlarge", devices=12)
    machine.set_memory(gib)
    made = planner(llama, replicas="auto", neuron_engine="library")

    assert (made.failures, made.replicas, made.load_one_at_a_time) == ([], replicas, in_turn)
    assert ("host memory holds no more" in made.findings["replicas"].detail) is (replicas < 12)


def test_on_the_cpu_each_replica_holds_the_whole_model(llama, machine):
    def host_memory(replicas):
        return finding("host memory", llama, dtype="bfloat16", replicas=replicas)

    machine.set_memory(70)
    assert planner(llama, replicas="auto").replicas == 1
    assert_says(host_memory(3), "ok", "3 replicas", "one at a time")
    assert_says(host_memory(4), "warn", "--replicas to 3")
    assert_says(host_memory(5), "fail", "--replicas to 3")


def test_the_plan_has_the_count_and_one_compile(inf2, tiny_model, jobs):
    made = plan(tiny_model(), replicas=2, max_total_tokens=64)

    assert (made.replicas, made.load_one_at_a_time, made.config.num_cores) == (2, False, 1)
    assert (plan(tiny_model(), num_cores=1, max_total_tokens=64).replicas, jobs) == (1, ["compile"])


def test_the_value_is_a_count_or_auto():
    assert settings_of(NEURON_SHARD_REPLICAS=' "Auto" ').options().replicas == "auto"
    assert settings_of("--replicas", "3").options().replicas == 3
    for wrong in ("0", "65", "many"):
        assert "auto or a whole number from 1 to 64" in refusal_of("--replicas", wrong)


def test_a_command_that_starts_one_shard_refuses_replicas(machine, tiny_model):
    groups = (Group.MODEL, Group.SHAPE)
    options = resolve(
        [Typed("--model-id", str(tiny_model()))], {"NEURON_SHARD_REPLICAS": "2"}, groups
    ).options()
    with pytest.raises(
        SetupError, match="NEURON_SHARD_REPLICAS is 2, and this command starts a single shard"
    ):
        prepare(options)
    assert Planner(options, "doctor").replicas == 2

    done = run_command("generate", "Hello", "--model-id", tiny_model(), "--replicas", "auto")
    assert done.returncode == 1 and "--replicas is auto" in done.stderr
