"""The address that the HTTP side listens on, checked before the model loads."""

import errno
import http.client
import ipaddress
import socket
from dataclasses import dataclass

from shard.types import SetupError


@dataclass(frozen=True)
class Address:
    host: str  # always an IP address: given a name, TGI's router listens on every interface
    port: int

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def local_host(self) -> str:
        """Where a client on this machine reaches it."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    @property
    def url(self) -> str:
        return f"http://{_join(self.local_host, self.port)}"

    def __str__(self) -> str:
        return _join(self.host, self.port)

    def is_healthy(self) -> bool:
        connection = http.client.HTTPConnection(self.local_host, self.port, timeout=2)
        try:
            self._connect(connection)
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def _connect(self, connection: http.client.HTTPConnection) -> None:
        connection.connect()


@dataclass(frozen=True, kw_only=True)
class PrivateAddress(Address):
    """A Unix socket, for a server that opens no port."""

    path: str
    host: str = "127.0.0.1"
    port: int = 0

    @property
    def url(self) -> str:
        return f"unix:{self.path}:"

    def __str__(self) -> str:
        return self.path

    def _connect(self, connection: http.client.HTTPConnection) -> None:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(connection.timeout)
        connection.sock.connect(self.path)


def free_address(hostname: str, port: int) -> Address:
    """Binds the address for a moment to prove that it can be had. Port 0 becomes a free port."""
    try:
        # IPv4 first, so that `localhost` means 127.0.0.1.
        family, *_, target = min(socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"Cannot resolve the hostname {hostname}: {error}",
            "set --hostname to 127.0.0.1 for this machine alone, or to 0.0.0.0 for every interface",
        ) from None
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
            return Address(*probe.getsockname()[:2])
    except OSError as error:
        fixes = {
            errno.EADDRINUSE: "stop the server that has it, or choose another --port",
            errno.EACCES: "choose a --port above 1023",
        }
        fix = fixes.get(error.errno or 0, "set --hostname to an address of this machine")
        raise SetupError(f"Cannot listen on {_join(hostname, port)}: {error.strerror}", fix) from None


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
