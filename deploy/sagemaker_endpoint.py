#!/usr/bin/env python3
"""Creates a SageMaker endpoint that runs the neuron-shard image. Needs only boto3."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

VARIANT = "primary"
# SageMaker's default host image for Neuron has a driver that is too old for this runtime.
NEURON_HOST_IMAGE = "al2-ami-sagemaker-inference-neuron-2"
_MODEL_VARIABLES = ("HF_MODEL_ID", "MODEL_ID")
_MODEL_DATA = "/opt/ml/model"


class Call(NamedTuple):
    service: str
    operation: str
    parameters: dict[str, object]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--name", required=True, help="of the model, the endpoint and its configuration")
    add("--image", required=True, help="the image's URI in your ECR repository")
    add("--role", required=True, help="the ARN of SageMaker's execution role")
    add("--model-data", help="s3:// folder or .tar.gz of an exported artifact or a checkpoint")
    add(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a setting; may be repeated. NAME alone passes on your own variable, which ps does not show",
    )
    add("--instance-type", default="ml.inf2.xlarge", help="to run on")
    add("--volume-size", type=int, metavar="GB", help="disk for the model, where the default is too small")
    add("--startup-timeout", type=int, default=1800, metavar="SECONDS", help="for /ping to answer")
    add("--network-isolation", action="store_true", help="cut the container off from the network")
    add("--min-instances", type=int, default=1, help="to start with")
    add("--max-instances", type=int, help="more than --min-instances turns autoscaling on")
    add("--target-concurrency", type=float, default=4, help="requests per instance; as many as run at once")
    add("--region", help="if not that of your AWS configuration")
    add("--dry-run", action="store_true", help="print the requests and send nothing")
    args, left_over = parser.parse_known_args(argv)
    if left_over:  # argparse would repeat them, and one may be a token
        flags = [word.partition("=")[0] for word in left_over if word.startswith("--")]
        parser.error(f"unknown flag {flags[0]}" if flags else "each NAME=VALUE needs an --env of its own")
    args.env = [f"{each}={os.environ[each]}" if each in os.environ else each for each in args.env]
    if problem := _find_problem(args):
        parser.error(problem)
    return args


def _find_problem(args: argparse.Namespace) -> str | None:
    """SageMaker would report most of these only after it has rented an instance."""
    if not all(re.fullmatch(r"[A-Za-z_]\w*=.*", pair, re.DOTALL) for pair in args.env):
        return "each --env must be NAME=VALUE, or the name of a variable that is set"
    if len(set(args.env)) > len(_environment(args)):
        return "--env gives two values for one name"
    model = next(filter(None, map(_environment(args).get, _MODEL_VARIABLES)), None)
    if not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?", args.name):
        return "--name takes up to 63 letters, digits and inner hyphens"
    if not args.instance_type.startswith("ml."):
        return f"SageMaker calls that instance type ml.{args.instance_type}"
    if args.model_data and not args.model_data.startswith("s3://"):
        return "--model-data must be an s3:// address; upload the folder with `aws s3 sync`"
    if not args.model_data and (not model or model.startswith("/")):
        return "there is no model: give --model-data, or a hub id as --env HF_MODEL_ID=..."
    if args.network_isolation and model and not model.startswith("/"):
        return f"--network-isolation keeps the container from downloading {model}; give --model-data instead"
    is_data_named = any(_MODEL_DATA in value for value in _environment(args).values())
    if args.model_data and model and not is_data_named:
        return f"both --model-data and {model} name the model; leave one out"
    if "API_KEY" in _environment(args):
        return "API_KEY would refuse every request, as SageMaker passes no Authorization header on"
    if not 60 <= args.startup_timeout <= 3600:
        return "--startup-timeout must be from 60 to 3600"
    if args.min_instances < 1 or (args.max_instances is not None and args.max_instances < args.min_instances):
        return "--min-instances must be at least 1, and --max-instances no less"
    if not args.target_concurrency > 0:
        return "--target-concurrency must be above 0"
    return None


def _environment(args: argparse.Namespace) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in args.env)


def _hidden(text: str, args: argparse.Namespace) -> str:
    """AWS quotes a map that it refuses, tokens and all."""
    for name, value in _environment(args).items():
        if value and re.search(r"TOKEN(?!S|IZER)|KEY|SECRET|PASSWORD", name.upper()):
            text = text.replace(f"{name}={value}", f"{name}=(hidden)")
    return re.sub(r"(?<=://)[^/\s]+(?=@)", "(hidden)", text)  # as in the address of a proxy


def endpoint_calls(args: argparse.Namespace) -> list[Call]:
    container: dict[str, object] = {"Image": args.image, "Environment": _environment(args)}
    if args.model_data:
        container["ModelDataSource"] = {"S3DataSource": _s3_source(args.model_data)}
    variant = {
        "VariantName": VARIANT,
        "ModelName": args.name,
        "InstanceType": args.instance_type,
        "InitialInstanceCount": args.min_instances,
        "ContainerStartupHealthCheckTimeoutInSeconds": args.startup_timeout,
        "ModelDataDownloadTimeoutInSeconds": args.startup_timeout,
        # Requests differ greatly in length, so random routing leaves slots idle.
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    }
    if args.instance_type.startswith(("ml.inf", "ml.trn")):
        variant["InferenceAmiVersion"] = NEURON_HOST_IMAGE
    if args.volume_size:
        variant["VolumeSizeInGB"] = args.volume_size
    model = {
        "ModelName": args.name,
        "ExecutionRoleArn": args.role,
        "PrimaryContainer": container,
        "EnableNetworkIsolation": args.network_isolation,
    }
    named = {"EndpointConfigName": args.name}
    return [
        Call("sagemaker", "create_model", model),
        Call("sagemaker", "create_endpoint_config", {**named, "ProductionVariants": [variant]}),
        Call("sagemaker", "create_endpoint", {**named, "EndpointName": args.name}),
    ]


def _s3_source(uri: str) -> dict[str, str]:
    if uri.endswith((".tar.gz", ".tgz")):
        return {"S3Uri": uri, "S3DataType": "S3Object", "CompressionType": "Gzip"}
    return {"S3Uri": uri.rstrip("/") + "/", "S3DataType": "S3Prefix", "CompressionType": "None"}


def scaling_calls(args: argparse.Namespace) -> list[Call]:
    if (args.max_instances or 0) <= args.min_instances:
        return []
    target = {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{args.name}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }
    capacity = {"MinCapacity": args.min_instances, "MaxCapacity": args.max_instances}
    metric = {"PredefinedMetricType": "SageMakerVariantConcurrentRequestsPerModelHighResolution"}
    policy = {
        "PolicyName": f"{args.name}-concurrency",
        "PolicyType": "TargetTrackingScaling",
        "TargetTrackingScalingPolicyConfiguration": {
            "TargetValue": args.target_concurrency,
            "PredefinedMetricSpecification": metric,
            "ScaleOutCooldown": 300,
            "ScaleInCooldown": 900,  # an instance takes minutes to come back
        },
    }
    return [
        Call("application-autoscaling", "register_scalable_target", {**target, **capacity}),
        Call("application-autoscaling", "put_scaling_policy", {**target, **policy}),
    ]


def deploy(args: argparse.Namespace, client: Callable[[str], Any]) -> int:
    from botocore.exceptions import BotoCoreError, ClientError, WaiterError

    done: list[str] = []

    def send(calls: list[Call]) -> None:
        for service, operation, parameters in calls:
            getattr(client(service), operation)(**parameters)
            done.append(operation)

    try:
        send(endpoint_calls(args))
        print(f"Waiting for {args.name}; its log is /aws/sagemaker/Endpoints/{args.name} in CloudWatch")
        patience = {"Delay": 30, "MaxAttempts": 2 * args.startup_timeout // 30 + 60}
        client("sagemaker").get_waiter("endpoint_in_service").wait(
            EndpointName=args.name, WaiterConfig=patience
        )
        send(scaling_calls(args))
    except (BotoCoreError, ClientError) as error:
        reason = error.last_response.get("FailureReason") if isinstance(error, WaiterError) else None
        print(_hidden(f"Failed: {reason or error}", args), file=sys.stderr)
        print(_removal(args, done), end="", file=sys.stderr)
        return 1
    print(f"{args.name} is in service, and is billed until it is removed.")
    print(_removal(args, done), end="")
    return 0


def _removal(args: argparse.Namespace, done: list[str]) -> str:
    kinds = [each.removeprefix("create_").replace("_", "-") for each in done if each.startswith("create_")]
    target = args.name + (f" --region {args.region}" if args.region else "")
    commands = "".join(f"  aws sagemaker delete-{kind} --{kind}-name {target}\n" for kind in reversed(kinds))
    return f"To remove what was created:\n{commands}" if commands else ""


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    if args.dry_run:
        args.env = [_hidden(pair, args) for pair in map("=".join, _environment(args).items())]
        print(json.dumps([call._asdict() for call in endpoint_calls(args) + scaling_calls(args)], indent=2))
        return 0
    import boto3

    return deploy(args, boto3.Session(region_name=args.region).client)


if __name__ == "__main__":
    sys.exit(main())
