"""A SageMaker endpoint, which takes only signed calls, and passes each to the container's /invocations."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

from launcher.client.service import Listener, Response, Unreachable
from shard.types import SetupError

_NAME = r"[a-zA-Z0-9][a-zA-Z0-9-]{0,62}"
_SHORT_URL = re.compile(rf"sagemaker://(?P<endpoint>{_NAME})(/(?P<component>{_NAME}))?/?")
_CONSOLE_URL = re.compile(
    r"https://runtime\.sagemaker\.(?P<region>[a-z0-9-]+)\.amazonaws\.com(\.cn)?"
    rf"/endpoints/(?P<endpoint>{_NAME})(/invocations)?/?"
)
_MOST_BODY_BYTES = 6_291_456
_READ_SECONDS = 70  # SageMaker gives a container 60
_BUSY = ("ThrottlingException", "ModelNotReadyException")
# /invocations tells these apart by a key. It would take another route's body for one of theirs.
_KEYS = {
    "/v1/chat/completions": "messages",
    "/v1/completions": "prompt",
    "/v1/embeddings": "input",
    "/invocations": None,
}


def is_sagemaker(url: str) -> bool:
    return url.startswith("sagemaker:") or bool(_CONSOLE_URL.fullmatch(url))


class SageMakerService:
    """Credentials, the region and any other endpoint URL are found as the AWS CLI finds them."""

    def __init__(self, url: str, concurrency: int) -> None:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError

        if not (match := _SHORT_URL.fullmatch(url) or _CONSOLE_URL.fullmatch(url)):
            raise SetupError(
                "--url does not name a SageMaker endpoint",
                "write sagemaker://ENDPOINT, or sagemaker://ENDPOINT/INFERENCE_COMPONENT",
            )
        named = match.groupdict()
        self.name = f"the SageMaker endpoint {named['endpoint']}"
        self._target = {"EndpointName": named["endpoint"]}
        self._target |= {"InferenceComponentName": named["component"]} if named.get("component") else {}
        config = Config(
            max_pool_connections=concurrency, read_timeout=_READ_SECONDS, retries={"total_max_attempts": 1}
        )
        try:
            self._client = boto3.Session().client("sagemaker-runtime", named.get("region"), config=config)
        except (BotoCoreError, ValueError) as error:
            raise self._unusable(error) from None
        self._threads = ThreadPoolExecutor(concurrency, thread_name_prefix="sagemaker")

    async def post(self, path: str, body: bytes, listener: Listener | None = None) -> Response:
        if path not in _KEYS:
            return Response.refusal(
                404, "route", f"Through SageMaker, `url` must be one of {', '.join(_KEYS)}"
            )
        if len(body) > _MOST_BODY_BYTES:
            return Response.refusal(
                413, "validation", f"SageMaker takes a body of at most {_MOST_BODY_BYTES} bytes"
            )
        if (key := _KEYS[path]) and key not in json.loads(body):
            return Response.refusal(422, "validation", f"Input validation error: `{key}` is required")
        return await asyncio.wrap_future(self._threads.submit(self._invoke, body))

    async def identity(self) -> str:
        return json.dumps(self._target)

    async def is_healthy(self) -> bool:
        return True  # SageMaker has no call for that, and itself routes around an instance that is not

    def will_recover(self) -> bool:
        return False

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _invoke(self, body: bytes) -> Response:
        from botocore import exceptions

        try:
            reply = self._client.invoke_endpoint(**self._target, ContentType="application/json", Body=body)
            return Response.of(200, reply["Body"].read(), reply["ResponseMetadata"].get("RequestId", ""))
        except exceptions.ClientError as error:
            fields, metadata = error.response, error.response["ResponseMetadata"]
            code, status = fields["Error"].get("Code"), metadata["HTTPStatusCode"]
            if code == "ModelError":  # the container's own reply, with no status if it took too long
                content = str(fields.get("OriginalMessage", "")).encode()
                if (status := fields.get("OriginalStatusCode") or 504) not in (401, 403):
                    return Response.of(status, content, metadata.get("RequestId", ""))
                raise SetupError(
                    f"The container behind {self.name} asks for a key, which SageMaker cannot pass on",
                    "remove API_KEY from the model's Environment",
                ) from None
            if code in _BUSY or status == 429 or status >= 500:
                return Response.of(429 if code in _BUSY else status, b"")
            raise self._unusable(error) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        ) as error:
            raise Unreachable(type(error).__name__) from None
        except exceptions.BotoCoreError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> SetupError:
        return SetupError(
            f"Cannot call {self.name}: {error}",
            "check its name, AWS_DEFAULT_REGION, and credentials that allow sagemaker:InvokeEndpoint",
        )
