"""Services that speak HTTP: one at a URL, and a private server on its Unix socket."""

import itertools
import json
import re
from functools import cached_property
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from launcher.client.service import Listener, Response, Unreachable
from launcher.process.private_server import PrivateServer, Served
from shard import __version__
from shard.types import SetupError

_CONNECT_SECONDS = 30.0
_SILENCE_SECONDS = 3600.0  # a plain reply sends nothing until its last token
# A Kubernetes service picks a pod for each connection, so a new pod gets work only from new connections.
_REQUESTS_A_CONNECTION = 16
_NAMED_ROUTE = re.compile(r"(/v1(/chat/completions|/completions|/embeddings)?)?/*$")
_ROOT = "give --url the root of the service, such as http://127.0.0.1:3000"


class HttpService:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            is_plain = parts.hostname and parts.port != 0 and parts.scheme in ("http", "https")
        except ValueError:
            is_plain = False
        if not is_plain or "@" in parts.netloc or parts.query or parts.fragment:
            raise SetupError("--url is neither a plain HTTP address nor sagemaker://ENDPOINT", _ROOT)
        self._root = self.name = f"{parts.scheme}://{parts.netloc}{_NAMED_ROUTE.sub('', parts.path)}"
        is_direct = parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(parts.netloc)
        self._proxy = None if is_direct else getproxies().get(parts.scheme)
        self._headers = {"Content-Type": "application/json", "User-Agent": f"neuron-shard/{__version__}"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._has_info = False
        self._sent = itertools.count(1)

    async def post(self, path: str, body: bytes, listener: Listener | None = None) -> Response:
        response = await self._call("POST", path, body, listener)
        if response.status in (401, 403):
            fix = "check the key" if "Authorization" in self._headers else "set API_KEY to its key"
            raise SetupError(f"{self.name} refuses the job with status {response.status}", fix)
        if 300 <= response.status < 400:
            raise SetupError(
                f"{self.name} redirects with status {response.status}, and neither a key nor a prompt is "
                "sent to another address",
                "give --url the address that it redirects to, which may only need https://",
            )
        if response.status in (404, 405) and not response.error_type and _describes(await self.get("/info")):
            return Response.refusal(
                response.status, "route", "The server has no such route"
            )  # as TGI's router
        return response

    async def get(self, path: str) -> Response:
        return await self._call("GET", path)

    async def identity(self) -> str:
        """The address may change, as with port-forward. It counts only where nothing describes the model."""
        info = await self.get("/info")
        if info.error_type == "route":
            raise SetupError(f"{self.name} is a path inside a server", _ROOT)
        if info.status == 429 or info.status >= 500:
            raise Unreachable(f"status {info.status}")
        if info.status in (401, 403) and info.error_type:
            raise SetupError(f"{self.name} needs another API key", "set API_KEY to its key")
        if not _describes(info):
            return self._root
        self._has_info = True
        return json.dumps([info.value.get(key) for key in ("model_id", "model_sha", "model_dtype")])

    async def is_healthy(self) -> bool:
        status = (await self.get("/health")).status
        return status == 200 if self._has_info else status < 500  # a gateway may have no such route

    def will_recover(self) -> bool:
        return False

    async def close(self) -> None:
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, as it needs the event loop."""
        return aiohttp.ClientSession(
            connector=self._connector(),
            timeout=self._timeout(),
            cookie_jar=aiohttp.DummyCookieJar(),  # a load balancer's would tie the job to one instance
        )

    def _connector(self) -> aiohttp.BaseConnector:
        return aiohttp.TCPConnector(limit=0)

    def _timeout(self) -> aiohttp.ClientTimeout:
        return aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)

    def _is_last_on_its_connection(self) -> bool:
        return next(self._sent) % _REQUESTS_A_CONNECTION == 0

    async def _call(
        self, method: str, path: str, body: bytes | None = None, listener: Listener | None = None
    ) -> Response:
        headers = self._headers | ({"Connection": "close"} if self._is_last_on_its_connection() else {})
        try:
            async with self._session.request(
                method,
                self._root + path,
                data=body,
                headers=headers,
                proxy=self._proxy,
                allow_redirects=False,
            ) as reply:
                if listener and reply.status == 200:
                    return await _follow(reply, listener)
                wait = reply.headers.get("Retry-After", "")
                seconds = float(wait) if wait.isdecimal() else 0.0
                return Response.of(
                    reply.status, await reply.read(), reply.headers.get("x-request-id", ""), seconds
                )
        except aiohttp.ClientSSLError as error:
            raise SetupError(
                f"No secure connection to {self.name}: {error}",
                "check --url, or set SSL_CERT_FILE to the certificate of the service's authority",
            ) from None
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(error.os_error.strerror or type(error).__name__) from None
        except aiohttp.ClientError as error:  # its message may quote a reply
            raise Unreachable(type(error).__name__) from None


class PrivateService(HttpService):
    def __init__(self, server: PrivateServer, served: Served) -> None:
        super().__init__("http://localhost")
        self.name = "the model's server"
        self._server, self._served = server, served

    async def post(self, path: str, body: bytes, listener: Listener | None = None) -> Response:
        """vLLM's routes for adapters answer in plain text, and here no proxy could have sent it."""
        response = await super().post(path, body, listener)
        is_text = response.status == 200 and response.value is None
        return response._replace(value=response.content.decode()) if is_text else response

    async def identity(self) -> str:
        return self._served.identity

    def will_recover(self) -> bool:
        """Its launcher starts a front or a replica again, or else it ends."""
        self._server.check()
        return True

    def _connector(self) -> aiohttp.BaseConnector:
        return aiohttp.UnixConnector(self._served.socket_path, limit=0)

    def _timeout(self) -> aiohttp.ClientTimeout:
        return aiohttp.ClientTimeout()  # the launcher watches the device

    def _is_last_on_its_connection(self) -> bool:
        return False


def _describes(info: Response) -> bool:
    return info.status == 200 and isinstance(info.value, dict) and "model_id" in info.value


async def _follow(reply: aiohttp.ClientResponse, listener: Listener) -> Response:
    """One of OpenAI's streams, in which an error after the first token is an event."""
    pending = b""
    async for data in reply.content.iter_any():
        *events, pending = (pending + data).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {"):
                parsed = Response.of(200, event.removeprefix(b"data: "))
                if "error" in parsed.value:
                    return parsed._replace(status=parsed.value["error"]["http_status_code"])
                listener(parsed.value)
    return Response(200, b"{}", {})
