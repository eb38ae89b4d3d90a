"""What `batch` and the Python API need of a service, wherever it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json, to_json

Listener = Callable[[Any], None]  # is given each event of a stream, parsed


class Response(NamedTuple):
    status: int
    content: bytes
    value: Any = None  # the content parsed, or None where it is not JSON
    request_id: str = ""
    retry_after: float = 0.0

    @classmethod
    def of(cls, status: int, content: bytes, request_id: str = "", retry_after: float = 0.0) -> "Response":
        try:
            value = from_json(content, allow_inf_nan=False)
        except ValueError:
            value = None
        return cls(status, content, value, request_id, retry_after)

    @classmethod
    def refusal(cls, status: int, error_type: str, message: str) -> "Response":
        """In the server's form."""
        return cls.of(status, to_json({"error": message, "error_type": error_type}))

    @property
    def error_type(self) -> str:
        return str(self.value.get("error_type") or "") if isinstance(self.value, dict) else ""

    @property
    def message(self) -> str:
        """That of an error, in TGI's, OpenAI's or Anthropic's form. It may quote the request."""
        error = self.value.get("error") if isinstance(self.value, dict) else None
        message = error.get("message") if isinstance(error, dict) else error
        return str(message or self.content[:500].decode(errors="replace") or f"Status {self.status}")


class Unreachable(Exception):
    """No reply came, or only a part of one."""


class Service(Protocol):
    name: str  # for messages

    async def post(self, path: str, body: bytes, listener: Listener | None = None) -> Response:
        """Raises Unreachable, or SetupError for what no other try can mend."""

    async def identity(self) -> str:
        """Text that changes when another model answers."""

    async def is_healthy(self) -> bool: ...

    def will_recover(self) -> bool:
        """Whether an outage is sure to end, or else to be reported here as a SetupError."""

    async def close(self) -> None: ...
