"""The calls to S3, and what each way of failing means. boto3 loads only when one is made."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

from shard.types import SetupError

SCHEME = "s3://"
CONNECTIONS = 16
_CONNECT_SECONDS = 10
_BLOCK_BYTES = 1 << 20
_ATTEMPTS = 4  # at a body that breaks off. boto3 itself repeats only the call that opens one
_CREDENTIALS = (
    "give this host or pod a role, run `aws configure` or `aws sso login`, or set AWS_PROFILE, or "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
)
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_OTHER_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")


class S3Object(NamedTuple):
    """One version of an object, as a listing showed it."""

    key: str
    size: int
    etag: str
    modified: str = ""  # only where a server gives no ETag


def changed(url: str) -> SetupError:
    return SetupError(
        f"{url} changed while the model was being read, so its files may be of two models",
        "start again once the upload is over. A new prefix for each version avoids this.",
    )


class Bucket:
    """The endpoint, the region and the credentials are found as boto3 always finds them."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[type["Bucket"], tuple[str]]:
        """A pickled checkpoint takes neither the connections nor the credentials along."""
        return Bucket, (self.name,)

    def url(self, key: str) -> str:
        return f"{SCHEME}{self.name}/{key}"

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(connect_timeout=_CONNECT_SECONDS, max_pool_connections=CONNECTIONS)
        try:
            with self._explained("", "s3:ListBucket"):
                return boto3.Session().client("s3", config=config)
        except ValueError as error:
            raise SetupError(
                f"boto3 refuses its settings: {error}", "correct AWS_ENDPOINT_URL or AWS's config file."
            ) from error

    @property
    def endpoint(self) -> str:
        return str(self._client.meta.endpoint_url)

    def objects(self, prefix: str) -> Iterator[S3Object]:
        with self._explained(prefix, "s3:ListBucket"):
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=prefix
            ):
                for each in page.get("Contents", ()):
                    etag = each.get("ETag", "").strip('"')
                    yield S3Object(each["Key"], each["Size"], etag, "" if etag else str(each["LastModified"]))

    def names_like(self, start: str) -> list[str]:
        """Some of the keys and folders that begin so. A policy may allow no look outside one folder."""
        with suppress(SetupError), self._explained(start, "s3:ListBucket"):
            page = self._client.list_objects_v2(Bucket=self.name, Prefix=start, Delimiter="/")
            folders = [each["Prefix"] for each in page.get("CommonPrefixes", ())]
            return folders + [each["Key"] for each in page.get("Contents", ())]
        return []

    def read(self, wanted: S3Object, start: int, end: int) -> Iterator[bytes]:
        """Those bytes of that very version, a block at a time."""
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        failures = 0
        while start < end:
            body = self._open(wanted, start, end)
            try:
                while block := body.read(_BLOCK_BYTES):
                    start += len(block)
                    yield block
            except (BotoCoreError, HTTPError) as error:
                if (failures := failures + 1) == _ATTEMPTS:
                    raise SetupError(
                        f"The download of {self.url(wanted.key)} broke off {failures} times: {error}",
                        "check the network, then start again.",
                    ) from error
            finally:
                body.close()

    def _open(self, wanted: S3Object, start: int, end: int) -> Any:
        condition = {"IfMatch": f'"{wanted.etag}"'} if wanted.etag else {}
        with self._explained(wanted.key, "s3:GetObject"):
            reply = self._client.get_object(
                Bucket=self.name, Key=wanted.key, Range=f"bytes={start}-{end - 1}", **condition
            )
        # Not every server that speaks S3 honours the condition.
        is_same = reply.get("ETag", "").strip('"') == wanted.etag or not wanted.etag
        whole = reply.get("ContentRange", f"/{reply['ContentLength']}").rpartition("/")[2]
        if is_same and whole == str(wanted.size) and reply["ContentLength"] == end - start:
            return reply["Body"]
        reply["Body"].close()
        if is_same and "ContentRange" not in reply and whole == str(wanted.size):
            raise SetupError(
                f"{self.endpoint} does not serve parts of an object", "copy the model to a folder."
            )
        raise changed(self.url(wanted.key))

    @contextmanager
    def _explained(self, key: str, permission: str) -> Iterator[None]:
        from botocore import exceptions

        url = self.url(key)
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(url, error.response.get("Error", {}), permission) from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise SetupError(
                f"There are no AWS credentials to read {url} with: {error}", _CREDENTIALS
            ) from error
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise SetupError(
                f"S3 does not answer for {url}: {error}",
                "check the network and AWS_ENDPOINT_URL. Under SageMaker's network isolation, give the "
                "model as model data instead.",
            ) from error
        except exceptions.BotoCoreError as error:  # such as an unknown profile, or a sign-in that has run out
            raise SetupError(
                f"boto3 cannot read {url}: {error}", f"correct that, or {_CREDENTIALS}"
            ) from error

    def _refusal(self, url: str, error: dict[str, str], permission: str) -> SetupError:
        code = error.get("Code", "")
        said = f"{code}: {error.get('Message') or 'no reason given'}".rstrip(".")
        if code == "NoSuchBucket":
            return SetupError(
                f"There is no bucket {self.name} at {self.endpoint}",
                "check its name, which `aws s3 ls` lists.",
            )
        if code in ("PreconditionFailed", "NoSuchKey", "InvalidRange"):
            return changed(url)
        if code in _BAD_CREDENTIALS:
            return SetupError(
                f"S3 does not accept the AWS credentials ({said})", f"renew them: {_CREDENTIALS}"
            )
        if code == "InvalidObjectState":
            return SetupError(f"{url} is archived ({said})", "restore it with `aws s3api restore-object`.")
        if code in ("AccessDenied", "AllAccessDisabled", "403"):
            key = ", and kms:Decrypt if a KMS key encrypts it" * (permission == "s3:GetObject")
            return SetupError(
                f"These AWS credentials may not read {url} ({said})",
                f"allow them {permission} there{key}. `aws sts get-caller-identity` shows whose they are.",
            )
        fix = "set AWS_DEFAULT_REGION to the bucket's." if code in _OTHER_REGION else "try again later."
        return SetupError(f"S3 failed for {url} ({said})", fix)
