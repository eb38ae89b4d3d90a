"""Batch files, the `batch` command inside the test's process, and a service whose replies a test chooses."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from launcher.commands import batch
from launcher.settings.resolve import resolve
from tests.support.http_cases import COMPLETIONS


def request(number, url=COMPLETIONS, **body):
    body = body or {"prompt": f"Prompt {number}", "max_tokens": 3, "temperature": 0}
    return {"custom_id": f"id-{number}", "method": "POST", "url": url, "body": body}


def write_lines(path, lines):
    """A line that is not bytes is written as JSON."""
    encoded = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in lines]
    path.write_bytes(b"".join(each + b"\n" for each in encoded))
    return path


def records(path):
    """By the number of the line that each answers. None may come twice."""
    parsed = [json.loads(line) for line in path.read_text().splitlines()]
    by_line = {int(each["id"].rpartition("_")[2]): each for each in parsed}
    assert len(by_line) == len(parsed)
    return dict(sorted(by_line.items()))


class _Invocation(NamedTuple):
    """It leaves the test's own signals and log alone."""

    environ: dict

    def read_settings(self, flags, groups):
        return resolve(flags, self.environ, groups)


def run_batch(source, output, *flags, **environ):
    """The exit status. A failure is raised."""
    return batch.run([*map(str, ("--input", source, "--output", output, *flags))], _Invocation(environ))


class Heard(NamedTuple):
    path: str
    body: dict
    headers: dict
    port: int  # the client's


def echo(heard):
    return 200, {"echo": heard.body}


class MockService(ThreadingHTTPServer):
    """`answer(heard)` gives a status, a body and perhaps headers, or None to drop the connection."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.heard = echo, []
        self.pages = {"/info": (200, {"model_id": "mock"}), "/health": (200, {})}

    def handle_error(self, request, client_address):
        """A job that stops hangs up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self._reply(*self.server.pages.get(self.path, (404, b"")))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        heard = Heard(self.path, body, dict(self.headers), self.client_address[1])
        self.server.heard.append(heard)
        if reply := self.server.answer(heard):
            self._reply(*reply)
        else:
            self.close_connection = True

    def _reply(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        closing = {"Connection": "close"} if self.close_connection else {}
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **closing, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def mock_service():
    with MockService() as service:
        threading.Thread(target=service.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
