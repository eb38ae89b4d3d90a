"""The requests for SageMaker and ECS, against botocore's service models. Nothing is sent anywhere."""

import json
import re

import boto3
import botocore.session
import pytest
from botocore.config import Config
from botocore.stub import Stubber
from botocore.validate import validate_parameters

from deploy import sagemaker_endpoint as script
from launcher.process.supervisor import LAST_EVENT_SECONDS, SHARD_STOP_SECONDS
from launcher.settings.hosting import DRAIN_SECONDS
from tests.support.servers import ROOT
from tests.support.settings import settings_of

ROLE = "arn:aws:iam::111122223333:role/serving"
IMAGE = "111122223333.dkr.ecr.us-east-1.amazonaws.com/neuron-shard:latest"
REQUIRED = ["--name", "llama", "--image", IMAGE, "--role", ROLE]
WITH_DATA = [*REQUIRED, "--model-data", "s3://models/artifact"]
TASK, SERVICE = (
    json.loads((ROOT / f"deploy/ecs/{name}.json").read_text()) for name in ("task-definition", "service")
)


@pytest.fixture(autouse=True)
def no_aws_account(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.delenv("AWS_PROFILE", raising=False)


def check_request(service, operation, parameters):
    model = botocore.session.get_session().get_service_model(service)
    shape = model.operation_model(operation.title().replace("_", "")).input_shape
    validate_parameters(parameters, shape)
    check_limits(parameters, shape)


def check_limits(value, shape):
    """botocore's own validation leaves choices, upper bounds and patterns to the service."""
    limits = shape.metadata
    if shape.type_name == "structure":
        for name, member in value.items():
            check_limits(member, shape.members[name])
    elif shape.type_name == "list":
        for member in value:
            check_limits(member, shape.member)
    elif shape.type_name == "map":
        for key, member in value.items():
            check_limits(key, shape.key)
            check_limits(member, shape.value)
    elif shape.type_name == "string":
        assert value in limits.get("enum", [value]), shape.name
        assert len(value) <= limits.get("max", len(value)), shape.name
        if not re.search(r"\\uD|\\p", pattern := limits.get("pattern", "")):  # which only Java reads
            assert re.match(pattern, value), shape.name
    else:
        assert value <= limits.get("max", value), shape.name


def dry_run(capsys, *argv):
    assert script.main([*argv, "--dry-run"]) == 0
    calls = json.loads(capsys.readouterr().out)
    for call in calls:
        check_request(**call)
    return {call["operation"]: call["parameters"] for call in calls}


def test_the_check_catches_what_botocore_lets_through():
    with pytest.raises(AssertionError, match="LaunchType"):
        check_request("ecs", "create_service", {**SERVICE, "launchType": "EC3"})


def test_an_isolated_endpoint_that_scales(capsys):
    flags = [
        "--network-isolation",
        "--max-instances",
        "3",
        "--startup-timeout",
        "3600",
        "--volume-size",
        "200",
    ]
    calls = dry_run(capsys, *WITH_DATA, *flags, "--env", "HF_NUM_CORES=2", "--env", "HF_TOKEN=hf_sesame")
    container = calls["create_model"]["PrimaryContainer"]
    [variant] = calls["create_endpoint_config"]["ProductionVariants"]
    assert calls["create_model"]["EnableNetworkIsolation"] is True
    assert container["Environment"] == {"HF_NUM_CORES": "2", "HF_TOKEN": "(hidden)"}
    assert container["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://models/artifact/"
    assert variant["InferenceAmiVersion"] == "al2-ami-sagemaker-inference-neuron-2"
    assert variant["ContainerStartupHealthCheckTimeoutInSeconds"] == 3600
    assert calls["register_scalable_target"]["MaxCapacity"] == 3
    assert calls["put_scaling_policy"]["ResourceId"] == f"endpoint/llama/variant/{variant['VariantName']}"


def test_a_cpu_endpoint_from_an_archive_gets_no_neuron_host_and_no_scaling(capsys):
    calls = dry_run(
        capsys, *REQUIRED, "--model-data", "s3://models/m.tar.gz", "--instance-type", "ml.c6i.xlarge"
    )
    assert list(calls) == ["create_model", "create_endpoint_config", "create_endpoint"]
    assert "InferenceAmiVersion" not in calls["create_endpoint_config"]["ProductionVariants"][0]
    assert (
        calls["create_model"]["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["CompressionType"]
        == "Gzip"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "there is no model"),
        (["--env", "HF_MODEL_ID=/opt/ml/model"], "there is no model"),
        (["--env", "HF_MODEL_ID=org/m", "--network-isolation"], "from downloading org/m"),
        (["--env", "HF_MODEL_ID"], "NAME=VALUE"),
        (["--model-data", "./artifact"], "aws s3 sync"),
        (["--model-data", "s3://m", "--instance-type", "inf2.xlarge"], "ml.inf2.xlarge"),
        (["--model-data", "s3://m", "--name", "my_model"], "inner hyphens"),
        (["--model-data", "s3://m", "--startup-timeout", "4000"], "from 60 to 3600"),
        (["--model-data", "s3://m", "--min-instances", "2", "--max-instances", "1"], "no less"),
        (["--model-data", "s3://m", "--target-concurrency", "0"], "above 0"),
        (["--model-data", "s3://m", "--env", "API_KEY=k"], "no Authorization header"),
        (["--model-data", "s3://m", "--env", "API_KEY="], "no Authorization header"),
        (["--model-data", "s3://m", "--env", "HF_MODEL_ID=org/base"], "leave one out"),
        (["--env", "HF_MODEL_ID=org/a", "--env", "HF_MODEL_ID=org/b"], "two values for one name"),
        (["--env", "HF_MODEL_ID=org/m", "HF_TOKEN=hf_sesame"], "an --env of its own"),
        (["--env", "HF_MODEL_ID=org/m", "--token=hf_sesame"], "unknown flag --token"),
    ],
)
def test_mistakes_are_refused_before_anything_is_rented(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        script.main([*REQUIRED, *flags, "--dry-run"])
    said = capsys.readouterr().err
    assert (message in said, "sesame" in said) == (True, False)


def test_a_token_can_come_from_the_shell_and_no_secret_is_printed(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    pairs = ["HF_TOKEN", "hf_api_token=sesame", "HTTPS_PROXY=http://me:sesame@proxy", "MAX_TOTAL_TOKENS=9"]
    pairs += ["HF_MODEL_ID=org/base", "LORA_ADAPTERS=sql=/opt/ml/model"]
    argv = [*WITH_DATA, *(f"--env={pair}" for pair in pairs)]
    sent = script.endpoint_calls(script.parse_arguments(argv))[0].parameters["PrimaryContainer"]
    shown = dry_run(capsys, *argv)["create_model"]["PrimaryContainer"]["Environment"]
    assert sent["Environment"]["HF_TOKEN"] == "hf_sesame"
    assert (shown["MAX_TOTAL_TOKENS"], "sesame" in str(shown)) == ("9", False)


def deploy_to_stubs(args, status, **description):
    """Stubbed clients answer without a request, and fail the test on a call that is out of turn."""
    session = boto3.Session("dummy", "dummy", region_name="us-east-1")
    services = ("sagemaker", "application-autoscaling")
    clients = {name: session.client(name, config=Config(defaults_mode="legacy")) for name in services}
    arn = "arn:aws:sagemaker:us-east-1:111122223333:thing/llama"
    with Stubber(clients["sagemaker"]) as sagemaker, Stubber(clients["application-autoscaling"]) as scaling:
        for call, key in zip(
            script.endpoint_calls(args), ("Model", "EndpointConfig", "Endpoint"), strict=True
        ):
            sagemaker.add_response(call.operation, {f"{key}Arn": arn}, call.parameters)
        times = dict.fromkeys(["CreationTime", "LastModifiedTime"], 0)
        described = {"EndpointName": "llama", "EndpointArn": arn, "EndpointStatus": status, **times}
        sagemaker.add_response("describe_endpoint", {**described, **description})
        if status == "InService":
            scaling.add_response("register_scalable_target", {})
            scaling.add_response("put_scaling_policy", {"PolicyARN": arn})
        exit_status = script.deploy(args, clients.get)
        sagemaker.assert_no_pending_responses()
        scaling.assert_no_pending_responses()
    return exit_status


def test_scaling_is_set_up_once_the_endpoint_is_in_service(capsys):
    assert deploy_to_stubs(script.parse_arguments([*WITH_DATA, "--max-instances", "2"]), "InService") == 0
    assert "aws sagemaker delete-endpoint --endpoint-name llama" in capsys.readouterr().out


def test_a_failed_endpoint_gives_its_reason_and_the_way_to_remove_it(capsys):
    args = script.parse_arguments([*WITH_DATA, "--max-instances", "2", "--region", "us-east-1"])
    assert deploy_to_stubs(args, "Failed", FailureReason="did not pass the ping health check") == 1
    assert capsys.readouterr().err.splitlines() == [
        "Failed: did not pass the ping health check",
        "To remove what was created:",
        "  aws sagemaker delete-endpoint --endpoint-name llama --region us-east-1",
        "  aws sagemaker delete-endpoint-config --endpoint-config-name llama --region us-east-1",
        "  aws sagemaker delete-model --model-name llama --region us-east-1",
    ]


def test_a_refusal_that_quotes_the_environment_shows_no_token(capsys):
    args = script.parse_arguments([*WITH_DATA, "--env", "HF_TOKEN=hf_sesame"])
    client = boto3.Session("dummy", "dummy", region_name="us-east-1").client("sagemaker")
    with Stubber(client) as sagemaker:
        sagemaker.add_client_error("create_model", "ValidationException", "Value '{HF_TOKEN=hf_sesame}'")
        assert script.deploy(args, lambda _: client) == 1
    assert capsys.readouterr().err.endswith("Value '{HF_TOKEN=(hidden)}'\n")


def test_the_ecs_requests_are_valid_and_agree_with_each_other():
    check_request("ecs", "register_task_definition", TASK)
    check_request("ecs", "create_service", SERVICE)
    [container], [balancer] = TASK["containerDefinitions"], SERVICE["loadBalancers"]
    assert SERVICE["taskDefinition"] == TASK["family"]
    assert balancer["containerName"] == container["name"]
    assert balancer["containerPort"] == container["portMappings"][0]["containerPort"]


def test_the_task_has_a_device_its_model_and_time_to_drain():
    [container] = TASK["containerDefinitions"]
    settings = settings_of(**{each["name"]: each["value"] for each in container["environment"]})
    assert settings.notes == []
    assert settings.value("model_id") == container["mountPoints"][0]["containerPath"]
    assert container["linuxParameters"]["devices"][0]["hostPath"] == "/dev/neuron0"
    assert container["stopTimeout"] > DRAIN_SECONDS + LAST_EVENT_SECONDS + SHARD_STOP_SECONDS


def test_every_flag_of_the_script_is_in_the_docs(capsys):
    with pytest.raises(SystemExit, match="0"):
        script.main(["--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert "--dry-run" in flags
    assert flags - set(re.findall(r"--[a-z-]+", (ROOT / "docs/deploy.md").read_text())) == set()
