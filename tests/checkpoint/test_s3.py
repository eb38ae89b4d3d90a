"""Models, artifacts and adapters at s3://, against a mock on loopback and against rclone's S3 server."""

import json
import os
import pickle
import shutil
import socket
import stat
import subprocess
import threading

import boto3
import pytest

from launcher.settings.values import AdapterChoice
from shard.checkpoint import s3 as prefixes
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.sentence_files import flat_name
from shard.checkpoint.source import Source
from shard.types import SetupError
from tests.support.adapters import three_adapters
from tests.support.checkpoints import (
    assert_says,
    assert_serves_like,
    edit_json,
    edit_tensors,
    plan,
    planner,
    refusal,
    served_dir,
    to_pickle,
)
from tests.support.peers import RCLONE, peer
from tests.support.quantised import SAMPLED_LLAMA, quantise
from tests.support.s3 import BUCKET, KEY_ID, SECRET, mock_s3, use_endpoint
from tests.support.servers import NEURON_SHARD, free_port, launched, run_command, serving, wait_for
from tests.vectors.models import write_pinned_embedder

WEIGHTS = "model/model.safetensors"
URL = f"s3://{BUCKET}/model"


@pytest.fixture(scope="module")
def loader():
    """Each new session would parse S3's description again."""
    return boto3.Session()._session.get_component("data_loader")


@pytest.fixture
def s3(machine, jobs, monkeypatch, loader):
    monkeypatch.setattr("botocore.session.create_loader", lambda *_: loader)
    monkeypatch.setattr(prefixes, "PART_BYTES", 100_000)
    with mock_s3(monkeypatch) as mocked:
        yield mocked


def opened(url=URL):
    return Source.open(url, None, HubAccess())


def refusal_to_open(url=URL):
    with pytest.raises(SetupError) as caught:
        opened(url).json("config.json")
    return str(caught.value)


def test_only_the_needed_files_are_fetched_and_only_once(s3, tiny_model, machine):
    s3.upload(tiny_model())
    spare = ("model/pytorch_model.bin", "model/optimizer.pt", "model/checkpoint-5/model.safetensors")
    s3.objects |= dict.fromkeys((*spare, "model-v2/config.json", "model.txt"), b"not this")
    config = plan(URL, dtype="float32").config
    assert config.model_id == URL
    assert_serves_like(config, tiny_model())
    assert len(s3.objects[WEIGHTS]) > prefixes.PART_BYTES
    assert not [key for key, _ in s3.reads if s3.objects[key] == b"not this"]

    s3.reads.clear()
    assert plan(f"{URL}/").config.model_dir == config.model_dir
    assert s3.reads == []
    for folder in (machine.cache / "s3").iterdir():
        assert not stat.S_IMODE(folder.stat().st_mode) & 0o077


def test_doctor_checks_the_tensors_from_headers_alone(s3, copy_of):
    s3.upload(model := copy_of())
    weights = planner(URL).findings["weights"]
    assert weights.status == "ok" and "tensors in 1 safetensors file(s) on S3" in weights.detail
    assert s3.sent(WEIGHTS) <= 1 << 16 < len(s3.objects[WEIGHTS])

    whole = s3.objects[WEIGHTS]
    for content, cause in ((whole[:-1], "truncated or damaged"), (whole[:99], "within its header")):
        s3.objects[WEIGHTS] = content
        assert_says(refusal(URL), f"{URL}/model.safetensors", cause, "upload it again")
    s3.objects[WEIGHTS] = b""
    assert "is not a safetensors file" in refusal(URL)
    edit_tensors(model, lambda tensors: {k: v for k, v in tensors.items() if k != "model.norm.weight"})
    s3.upload(model)
    assert "model.norm.weight" in refusal(URL)


def test_a_header_longer_than_the_first_read_is_read_whole(s3):
    entries = {f"layer.{n}": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n in range(2000)}
    header = json.dumps(entries).encode()
    s3.objects[WEIGHTS] = len(header).to_bytes(8, "little") + header + bytes(2000)
    assert (
        len(header) > 1 << 16 and opened().snapshot.headers(["model.safetensors"])[0].keys() == entries.keys()
    )


def test_doctor_leaves_a_pickle_where_it_is(s3, copy_of):
    to_pickle(model := copy_of())
    assert "on S3; their tensors are checked once" in planner(s3.upload(model)).findings["weights"].detail
    assert s3.sent(".bin") == 0


@pytest.mark.parametrize(
    ("scheme", "said"), [("fp8", "tensors in 1 safetensors file(s) on S3"), ("nf4", "checked once they are")]
)
def test_quantised_weights_are_checked_as_far_as_headers_go(s3, tiny_model, tmp_path, scheme, said):
    """bitsandbytes keeps a weight's shape in a tensor, which no header shows."""
    quantised, _ = quantise(tiny_model(**SAMPLED_LLAMA), tmp_path, scheme)
    weights = planner(s3.upload(quantised)).findings["weights"]
    assert weights.status == "ok" and said in weights.detail


def test_a_changed_object_is_fetched_anew_and_the_others_are_not(s3, copy_of):
    before = served_dir(s3.upload(model := copy_of())) / "model.safetensors"
    old = s3.objects[WEIGHTS]
    edit_tensors(model, lambda tensors: {name: -array for name, array in tensors.items()})
    s3.upload(model)
    s3.reads.clear()
    assert (served_dir(URL) / "model.safetensors").read_bytes() == s3.objects[WEIGHTS] != old
    assert {key for key, _ in s3.reads} == {WEIGHTS}
    assert before.read_bytes() == old  # a server may still be using it


@pytest.mark.parametrize("honours_conditions", [True, False])
def test_an_object_that_changes_during_its_download_is_refused(s3, honours_conditions):
    s3.objects[WEIGHTS], s3.honours_conditions = b"a" * 250_000, honours_conditions
    s3.before_read = lambda key, start: start and s3.objects.update({key: b"b" * 250_000})
    source = opened()
    with pytest.raises(SetupError, match="changed while the model was being read"):
        source.path("model.safetensors")
    assert not source.is_fetched(["model.safetensors"])
    assert opened().path("model.safetensors").read_bytes() == b"b" * 250_000


def test_an_upload_that_goes_on_during_the_download_is_noticed(s3, tiny_model):
    s3.upload(tiny_model())
    newer = {"model/config.json": s3.objects["model/config.json"] + b"\n"}
    s3.before_read = lambda key, start: key == WEIGHTS and start and s3.objects.update(newer)
    assert_says(refusal(URL), f"{URL}/config.json changed", "once the upload is over")


def test_a_body_that_breaks_off_is_taken_up_again_but_not_for_ever(s3):
    s3.objects |= {"model/a": (content := os.urandom(250_000)), "model/b": b"b" * 1000}
    s3.breaks = {"model/a": 3, "model/b": 99}
    assert opened().path("a").read_bytes() == content
    with pytest.raises(SetupError, match="model/b broke off 4 times"):
        opened().path("b")


def test_a_copy_that_was_cut_short_on_disk_is_fetched_again(s3):
    s3.objects["model/a"] = b"whole"
    opened().path("a").write_bytes(b"wh")
    assert opened().path("a").read_bytes() == b"whole"


def test_a_download_that_cannot_fit_is_refused_before_it_starts(s3, monkeypatch):
    s3.objects["model/config.json"] = b"{}"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 8, 1))
    assert_says(refusal_to_open(), f"Downloading {URL}/ needs more than", "NEURON_SHARD_CACHE")
    assert s3.reads == []


def test_the_room_that_a_killed_download_took_is_not_asked_for_twice(s3, monkeypatch):
    s3.objects["model/a"] = b"a" * 1000
    entry = opened().path("a").resolve().parent
    entry.rename(f"{entry}.partial")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(2000, 1990, 10))
    assert opened().path("a").read_bytes() == b"a" * 1000


def test_a_pickled_source_holds_no_credentials(s3):
    """As --adapter-root keeps one."""
    s3.objects["model/a"] = b"a"
    kept = pickle.dumps(opened())
    assert SECRET.encode() not in kept and pickle.loads(kept).path("a").read_bytes() == b"a"


def test_the_folders_of_sentence_transformers_are_fetched_too(s3, tmp_path):
    (model := tmp_path / "embedder").mkdir()
    served = served_dir(s3.upload(write_pinned_embedder(model)))
    for name in ("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"):
        assert (served / flat_name(name)).read_bytes() == (model / name).read_bytes()


def test_subfolders_odd_names_and_markers(s3, logs, tmp_path):
    kept = {"modules.json": b"{}", "1_Pooling/config.json": b'{"a": 1}', "é +%20&.txt": b"odd", "empty": b""}
    markers = dict.fromkeys(("", "1_Pooling/", "1_Pooling"), b"")
    strays = dict.fromkeys(("../../../up", f"{tmp_path}/absolute", "a/../b", "a//b", "./c", "x" * 256), b"no")
    s3.objects |= {f"model/{name}": content for name, content in (kept | markers | strays).items()}
    source = opened()
    assert set(source.snapshot.files) == set(kept)
    assert source.names() == ["1_Pooling", "empty", "modules.json", "é +%20&.txt"]
    assert [path.read_bytes() for path in source.fetch(kept)] == list(kept.values())
    assert source.inside("1_Pooling").json("config.json") == source.json("1_Pooling/config.json") == {"a": 1}
    assert any("Leaving out" in line and "and 3 more" in line for line in logs)
    with pytest.raises(SetupError, match="lacks"):
        source.path("../../../up")


@pytest.mark.parametrize(
    ("prefix", "typed"),
    [("", "s3://models"), ("a/b", "S3://models/a/b/config.json"), ("run/final", "s3://models/run/")],
)
def test_ways_to_name_the_model(s3, tiny_model, prefix, typed):
    s3.upload(tiny_model(), prefix)
    assert not planner(typed).failures


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("s3://other/model", ["There is no bucket other at http://127.0.0.1", "check its name"]),
        (URL, [f"There is nothing below {URL}/, though there is model-v2/", "check the prefix"]),
        ("s3://models/job/model.tar.gz", ["is an archive", "unpack it", "aws s3 sync"]),
        ("s3://models/job", ["has no config.json", "unpack model.tar.gz"]),
        ("s3://models/model-v2/model.safetensors", ["is one object", "pass its folder"]),
        ("s3://me:sesame@models/model", ["is no bucket's name", "s3://BUCKET/PREFIX"]),
        ("s3://", ["is no bucket's name"]),
    ],
)
def test_an_address_that_holds_no_model(s3, url, parts):
    s3.objects |= {"model/": b"", "model-v2/model.safetensors": b"x", "job/model.tar.gz": b"x"}
    assert_says(message := refusal(url), *parts)
    assert "sesame" not in message


@pytest.mark.parametrize(
    ("what", "code", "parts"),
    [
        ("list", "AccessDenied", ["may not read s3://models/model/ ", "allow them s3:ListBucket"]),
        ("model/config.json", "AccessDenied", ["model/config.json", "s3:GetObject", "kms:Decrypt"]),
        ("model/config.json", "InvalidObjectState", ["is archived", "restore-object"]),
        ("list", "ExpiredToken", ["does not accept the AWS credentials", "renew them"]),
    ],
)
def test_a_refusal_by_s3(s3, what, code, parts):
    s3.objects["model/config.json"], s3.errors[what] = b"{}", (403, code)
    assert_says(refusal_to_open(), code, *parts)


@pytest.mark.parametrize(
    ("variables", "parts"),
    [
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, ["no AWS credentials", "aws configure"]),
        ({"AWS_SECRET_ACCESS_KEY": ""}, ["no AWS credentials", "AWS_SECRET_ACCESS_KEY"]),
        ({"AWS_ACCESS_KEY_ID": "other"}, ["does not accept the AWS credentials"]),
        ({"AWS_PROFILE": "absent"}, ["profile (absent)", "AWS_PROFILE"]),
        ({"AWS_ENDPOINT_URL": "127.0.0.1"}, ["Invalid endpoint", "correct AWS_ENDPOINT_URL"]),
    ],
)
def test_a_mistake_in_aws_settings(s3, monkeypatch, variables, parts):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_says(refusal_to_open(), *parts)


def test_a_copy_is_not_served_while_s3_cannot_vouch_for_it(s3, monkeypatch):
    s3.objects["model/config.json"] = b"{}"
    opened().path("config.json")
    s3.errors["list"] = (500, "InternalError")
    assert_says(refusal_to_open(), "InternalError", "try again later")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_endpoint(monkeypatch, closed.getsockname()[1])
        assert_says(refusal_to_open(), "S3 does not answer", "check the network")


def test_a_revision_is_refused(s3):
    assert "S3 has no revisions" in refusal(URL, revision="v2")


def test_an_adapter_beside_its_base_or_merged_into_it(s3, tiny_model, tmp_path):
    adapter = shutil.copytree(dict(three_adapters(tiny_model()))["attention"], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=s3.upload(tiny_model()) + "/")
    choice = AdapterChoice("mine", s3.upload(adapter, "adapter"))
    [(_, folder)] = plan(URL, lora_adapters=(choice,)).config.lora_adapters
    with open(f"{folder}/adapter_model.safetensors", "rb") as file:
        assert file.read() == s3.objects["adapter/adapter_model.safetensors"]
    assert f"a LoRA adapter for {URL}" in planner(choice.location).findings["model"].detail
    other = s3.upload(tiny_model(), "other")
    assert "nothing confirms" in refusal(other, lora_adapters=(choice,))


@pytest.mark.slow
def test_a_killed_download_shows_its_progress_and_leaves_nothing_that_looks_whole(s3, tiny_model):
    s3.upload(tiny_model())
    released, reads = threading.Event(), []
    # The first read of the weights is that of their header.
    s3.before_read = lambda key, _: key == WEIGHTS and (reads.append(key), reads[1:] and released.wait())
    try:
        with launched(*NEURON_SHARD, "serve", URL, "--json-output", env={"PORT": 0}) as server:
            server.wait_for_log(rf'"Downloading {URL}: 0.0 MiB of [\d.]+ MiB, 0:\d\d so far"')
            server.child("shard.jobs.download_s3").kill()
            assert server.wait() == 1 and server.json_lines()[-1]["level"] == "ERROR"
    finally:
        released.set()
    assert not opened().is_fetched(["model.safetensors"])
    assert (served_dir(URL) / "model.safetensors").read_bytes() == s3.objects[WEIGHTS]


@pytest.mark.slow
def test_export_from_s3_and_verify_and_serve_the_artifact_from_there(s3, tiny_model, tmp_path):
    shape = ["--emulate", "--neuron-engine", "native", "--max-batch-size", "2", "--max-total-tokens", "32"]
    done = run_command("export", s3.upload(tiny_model()), *shape, "--output", tmp_path / "artifact")
    assert done.returncode == 0, done.stderr
    url = s3.upload(tmp_path / "artifact", "private/artifact")

    done = run_command("verify", url, "--emulate", "--json")
    assert json.loads(done.stdout)["verdict"] == "match", done.stderr
    assert "private" not in done.stdout and SECRET not in done.stderr
    with serving(url, "--emulate") as server:
        assert server.generate("The", max_new_tokens=2).is_success
        assert server.get("/info").json()["model_id"] == url
        assert SECRET not in server.child("shard").environ().values()
        assert "Compiling" not in server.output()


@pytest.mark.slow
def test_against_a_real_s3_server(machine, jobs, copy_of, tmp_path, monkeypatch):
    model = copy_of(name=f"store/{BUCKET}/model")
    shutil.copytree(model, model.with_name("model-v2"))
    for number in range(1100):  # more than a page, and listed before the model's files
        (model / f"a {number}.log").touch()
    use_endpoint(monkeypatch, port := free_port())
    monkeypatch.setattr(prefixes, "PART_BYTES", 100_000)
    flags = [f"--addr=127.0.0.1:{port}", f"--auth-key={KEY_ID},{SECRET}", "--dir-cache-time=0s", "--config="]
    with subprocess.Popen([peer(RCLONE), "serve", "s3", tmp_path / "store", *flags]) as rclone:
        try:
            wait_for(lambda: _accepts(port), lambda: "rclone")
            assert len(opened().snapshot.files) == len(os.listdir(model))
            assert "on S3, " in planner(URL).findings["weights"].detail
            assert_serves_like(plan(URL, dtype="float32").config, model)

            stale = opened()
            (model / "a 0.log").write_text("one")
            listed = opened()
            assert listed.folder != stale.folder
            (model / "a 0.log").write_text("two")
            with pytest.raises(SetupError, match="changed while"):
                listed.path("a 0.log")
            assert opened().path("a 0.log").read_text() == "two"

            assert "There is no bucket other" in refusal("s3://other/model")
            assert "There is nothing below" in refusal(f"s3://{BUCKET}/mod")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
            assert "does not accept the AWS credentials" in refusal(URL)
        finally:
            rclone.terminate()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
