"""The command itself, as a real process."""

import json
import sys

from launcher.commands.doctor import doctor
from tests.support.checkpoints import LLAMA_2_7B, LLAMA_2_13B, assert_says, config_only, options
from tests.support.servers import run_command

LISTS_IMPORTS = (sys.executable, "-X", "importtime", "-m", "launcher")


def test_llama_2_13b_is_refused_on_an_inf2_xlarge_from_its_config_alone(machine, tmp_path):
    model = config_only(tmp_path / "13b", LLAMA_2_13B)
    shape = ("--max-batch-size", 4, "--max-total-tokens", 4096)
    done = run_command("doctor", "--model-id", model, "--instance-type", "inf2.xlarge", *shape)

    assert done.returncode == 1
    assert_says(
        done.stdout,
        "FAIL  device memory  The model does not fit in device memory: weights 23.9 GiB + KV cache 12.5 GiB",
        "no batch size leaves headroom (weights and cache alone are full at 2)",
        "Fix: use --max-total-tokens 512, or use --quantize int8",
    )


def test_llama_2_7b_is_accepted_there_without_importing_anything_slow(machine, tmp_path):
    env = {"MODEL_ID": config_only(tmp_path / "7b", LLAMA_2_7B), "HF_BATCH_SIZE": 1, "MAX_TOTAL_TOKENS": 2048}
    done = run_command(
        "doctor", "--instance-type", "ml.inf2.xlarge", "--json", env=env, command=LISTS_IMPORTS
    )
    report = json.loads(done.stdout)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    assert (done.returncode, report["ok"]) == (0, True)
    assert report["plan"]["max_batch_size"] == {"value": 1, "origin": "HF_BATCH_SIZE"}
    assert report["plan"]["num_cores"] == {"value": 2, "origin": "inf2.xlarge"}
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert (statuses["device memory"], statuses["speed"], statuses["host memory"]) == ("ok", "ok", "warn")
    assert "launcher.commands.doctor" in imported and not imported & {
        "torch",
        "transformers",
        "huggingface_hub",
        "pydantic",
    }


def test_a_launcher_option_that_we_lack_is_refused_by_name(machine, tiny_model):
    done = run_command("doctor", "--model-id", tiny_model(), env={"NUM_SHARD": 2})

    assert done.returncode != 0 and "NUM_SHARD" in done.stderr


def test_without_a_model_it_checks_the_host_one_line_each(inf2, capsys):
    assert doctor(options(num_cores=2)) == 0
    *lines, _, verdict = capsys.readouterr().out.splitlines()

    assert [line.split()[:2] for line in lines] == [
        ["ok", n] for n in ("back", "packages", "device", "driver", "cores")
    ]
    assert "`neuron-shard doctor MODEL` checks" in verdict


def test_every_failure_has_a_fix_and_none_hides_another(machine, copy_of, capsys):
    machine.become(driver="2.10.11.0")
    machine.install({"neuronx-cc": "1.0"})
    (model := copy_of()).joinpath("tokenizer.json").unlink()

    assert doctor(options(model, num_cores=8), as_json=True) == 1
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [check["name"] for check in checks if check["status"] == "fail" and check["fix"]] == [
        *("packages", "driver", "cores", "tokenizer")
    ]


def test_an_unknown_instance_type_gets_the_list(machine, capsys):
    assert doctor(options(instance_type="g5.xlarge")) == 1
    assert_says(capsys.readouterr().out, "g5.xlarge is not an instance type", "inf2.xlarge, inf2.8xlarge")


def test_weights_are_judged_by_their_header_alone(machine, copy_of, capsys):
    path = copy_of() / "model.safetensors"
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    terabyte, end = 1 << 40, len(content) - 8 - length
    header["extra"] = {"dtype": "U8", "shape": [terabyte], "data_offsets": [end, end + terabyte]}
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end + terabyte)  # sparse

    assert doctor(options(path.parent)) == 0
    assert "1024.0 GiB" in capsys.readouterr().out
    path.unlink()
