"""As much of S3 as reading a model needs, on a loopback port, and an environment that reaches no other."""

import hashlib
import os
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET = "models"
KEY_ID, SECRET = "made-up-key-id", "made-up-secret"
_PAGE = 3  # so that every listing of a model has several


def use_endpoint(monkeypatch, port):
    """boto3 then finds these credentials or none, and calls nothing but that port."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@dataclass
class S3:
    objects: dict = field(default_factory=dict)  # key -> bytes
    reads: list = field(default_factory=list)  # (key, bytes sent)
    errors: dict = field(default_factory=dict)  # "list" or a key -> (status, code)
    breaks: dict = field(default_factory=dict)  # key -> how many of its bodies stop half way
    before_read: object = None  # called with each key and offset
    honours_conditions: bool = True

    def upload(self, folder, prefix="model"):
        for path in folder.rglob("*"):
            if path.is_file():
                self.objects[f"{prefix}/{path.relative_to(folder)}".lstrip("/")] = path.read_bytes()
        return f"s3://{BUCKET}/{prefix}"

    def sent(self, ending):
        return sum(count for key, count in self.reads if key.endswith(ending))

    def answer(self, path, query, headers):
        bucket, _, key = unquote(path)[1:].partition("/")
        if f"Credential={KEY_ID}/" not in headers.get("Authorization", ""):
            return _error(403, "InvalidAccessKeyId")
        if bucket != BUCKET:
            return _error(404, "NoSuchBucket")
        if fault := self.errors.get(key or "list"):
            return _error(*fault)
        return self._read(key, headers) if key else self._list(query)

    def _list(self, query):
        start, rows = query.get("prefix", ""), {}
        for key in sorted(key for key in self.objects if key.startswith(start)):
            if "delimiter" in query and "/" in key[len(start) :]:
                folder = key[: key.index("/", len(start)) + 1]
                rows[folder] = f"<CommonPrefixes><Prefix>{quote(folder)}</Prefix></CommonPrefixes>"
            else:
                facts = f"<Size>{len(self.objects[key])}</Size><ETag>{_etag(self.objects[key])}</ETag>"
                rows[key] = f"<Contents><Key>{quote(key)}</Key>{facts}</Contents>"
        first = int(query.get("continuation-token", 0))
        more = (
            f"<IsTruncated>true</IsTruncated><NextContinuationToken>{first + _PAGE}</NextContinuationToken>"
        )
        page = "".join([*rows.values()][first : first + _PAGE]) + more * (len(rows) > first + _PAGE)
        return (
            200,
            {},
            f"<ListBucketResult><EncodingType>url</EncodingType>{page}</ListBucketResult>".encode(),
        )

    def _read(self, key, headers):
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", headers["Range"]).groups())
        if self.before_read:
            self.before_read(key, first)
        if (content := self.objects.get(key)) is None:
            return _error(404, "NoSuchKey")
        if self.honours_conditions and headers["If-Match"] != _etag(content):
            return _error(412, "PreconditionFailed")
        part = content[first : last + 1]
        facts = {"ETag": _etag(content), "Content-Range": f"bytes {first}-{last}/{len(content)}"}
        facts["Content-Length"] = len(part)
        if self.breaks.get(key):
            self.breaks[key] -= 1
            part = part[: len(part) // 2]
        self.reads.append((key, len(part)))
        return 206, facts, part


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def _error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>The mock says no</Message></Error>".encode()


@contextmanager
def mock_s3(monkeypatch):
    s3 = S3()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, headers, body = s3.answer(url.path, dict(parse_qsl(url.query)), self.headers)
            with suppress(ConnectionError):  # a test has killed the reader
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_endpoint(monkeypatch, server.server_port)
        try:
            yield s3
        finally:
            server.shutdown()
