"""As much of the Hugging Face hub as a download needs, on a loopback port."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_for_the_mock"


@dataclass
class Hub:
    revisions: dict = field(default_factory=dict)  # (repository, revision) -> (sha, folder)
    access: dict = field(default_factory=dict)  # repository -> "public", "gated" or "private"
    downloads: list = field(default_factory=list)
    stalled: dict = field(default_factory=dict)  # file -> the Event that its download waits for
    is_down: bool = False

    def publish(self, repository, folder, revision="main", access="public"):
        sha = hashlib.sha1(f"{repository} {folder}".encode()).hexdigest()
        self.revisions[repository, revision] = self.revisions[repository, sha] = (sha, folder)
        self.access[repository] = access
        return sha

    def answer(self, method, path, authorization):
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(?:revision|tree)/([^/]+)()", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if self.is_down or not match:
            return 503 if self.is_down else 404, {}, b""
        repository, revision, name = map(unquote, match.groups())
        access, is_known = self.access.get(repository), authorization == f"Bearer {TOKEN}"
        if access is None or (access == "private" and not is_known):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (repository, revision) not in self.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        sha, folder = self.revisions[repository, revision]
        if listing and "/tree/" in path:
            paths = [p for p in folder.rglob("*") if p.is_file()]
            tree = [{"path": str(p.relative_to(folder)), "size": p.stat().st_size} for p in paths]
            return 200, {}, json.dumps([{"type": "file", "oid": sha, **entry} for entry in tree]).encode()
        if listing:
            files = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()]
            limits = {"private": access == "private", "gated": access == "gated" and "auto"}
            return 200, {}, json.dumps({"id": repository, "sha": sha, "siblings": files, **limits}).encode()
        if access == "gated" and not is_known:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        content = (folder / name).read_bytes()
        if method == "GET":
            self.downloads.append(name)
            if name in self.stalled:
                self.stalled[name].wait()
        return 200, {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content


@contextmanager
def mock_hub(monkeypatch, cache):
    """Points the hub library at a Hub, with no token and an empty cache."""
    from huggingface_hub import constants

    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(
                self.command, urlsplit(self.path).path, self.headers["Authorization"]
            )
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_XET_CACHE", str(cache / "xet"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        try:
            yield hub
        finally:
            for event in hub.stalled.values():
                event.set()
            server.shutdown()
