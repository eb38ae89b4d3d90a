"""`batch --url sagemaker://...`, through boto3 to a mock on loopback. Its replies follow botocore's model."""

import json
from collections import Counter

import pytest

from launcher.client.sagemaker import SageMakerService, is_sagemaker
from shard.types import SetupError
from tests.support.jobs import echo, records, request, run_batch, write_lines
from tests.support.s3 import use_endpoint


@pytest.fixture(autouse=True)
def fake_account(service, monkeypatch):
    use_endpoint(monkeypatch, service.server_port)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "FAKE")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")  # the client must turn boto3's retries off itself


def failure(status, code, **fields):
    return status, {"Message": "Failed", **fields}, {"x-amzn-ErrorType": code}


def of_container(status, message):
    body = json.dumps({"error": message, "error_type": "validation"})
    return failure(424, "ModelError", OriginalStatusCode=status, OriginalMessage=body)


def test_lines_are_signed_and_the_containers_own_status_decides(service, source, output):
    tries = Counter()
    first_replies = {
        "throttled": failure(400, "ThrottlingException"),
        "full": of_container(429, "Model is overloaded"),
        "slow": of_container(0, ""),
        "refused": of_container(422, "Too long"),
    }

    def answer(heard):
        tries[prompt := heard.body["prompt"]] += 1
        return first_replies[prompt] if tries[prompt] == 1 else echo(heard)

    service.answer = answer
    lines = [request(name, prompt=name) for name in first_replies]
    write_lines(source, [*lines, request(5, "/v1/messages"), request(6, "/v1/chat/completions", prompt="a")])

    assert run_batch(source, output, "--url", "sagemaker://chat/part", API_KEY="open sesame") == 3

    statuses = [each["response"]["status_code"] for each in records(output).values()]
    assert statuses == [200, 200, 200, 422, 404, 422]
    assert records(output)[4]["error"] == {"code": "validation", "message": "Line 4: Too long"}
    assert len(service.heard) == 7
    for path, _, headers, _ in service.heard:
        assert (path, headers["X-Amzn-SageMaker-Inference-Component"]) == (
            "/endpoints/chat/invocations",
            "part",
        )
        assert headers["Authorization"].startswith("AWS4-HMAC-SHA256 Credential=FAKE/")
        assert "/us-west-2/sagemaker/aws4_request" in headers["Authorization"]


def test_a_missing_endpoint_or_credential_stops_the_job_and_fails_no_line(
    service, source, output, monkeypatch
):
    service.answer = lambda _: failure(400, "ValidationError", Message="Endpoint chat not found")
    with pytest.raises(SetupError, match="Cannot call the SageMaker endpoint chat: .*not found"):
        run_batch(source, output, "--url", "sagemaker://chat")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(SetupError, match="Unable to locate credentials"):
        run_batch(source, output, "--url", "sagemaker://chat")
    assert not records(output)


def test_the_consoles_url_gives_the_endpoint_and_its_region(service):
    url = "https://runtime.sagemaker.eu-west-1.amazonaws.com/endpoints/chat/invocations"
    endpoint = SageMakerService(url, 1)
    assert is_sagemaker(url) and endpoint.name.endswith(" chat")
    assert (endpoint._client.meta.region_name, endpoint._client.meta.endpoint_url) == (
        "eu-west-1",
        service.url,
    )
    with pytest.raises(SetupError, match="does not name a SageMaker endpoint"):
        SageMakerService("sagemaker://my_endpoint", 1)
