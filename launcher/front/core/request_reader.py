"""The way in from one client: its body, and who it is from."""

from functools import partial

from starlette.requests import Request

from launcher.front.core.base_service import BaseService
from launcher.front.core.bodies import Document
from launcher.front.core.callers import Caller
from launcher.front.core.errors import ApiError, invalid
from launcher.front.core.memory_budget import Reserve
from launcher.json_reader import TooManyValuesError, read_json

_BYTES_PER_VALUE = 100  # about what a parsed value takes


async def read_request(
    service: BaseService, request: Request, reserve: Reserve, reserve_output: Reserve
) -> Document:
    body = await _read_body(request, service.config.payload_limit, reserve)
    try:
        # A byte costs about a fiftieth as much to parse as to tokenise.
        value, values = await service.compute(len(body) // 50, partial(read_json, body))
    except TooManyValuesError as error:
        raise invalid(str(error)) from None
    except ValueError as error:
        raise ApiError(400, "validation", f"Failed to parse the request body as JSON: {error}") from None
    reserve(values * _BYTES_PER_VALUE)
    address = request.client.host if request.client else ""
    return Document(value, len(body), Caller.of(service.config, address, value, reserve_output))


async def _read_body(request: Request, limit: int, reserve: Reserve) -> bytes:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise ApiError(415, "validation", "Expected request with `Content-Type: application/json`")
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    async for chunk in request.stream():
        _check_size(len(body) + len(chunk), limit)
        reserve(len(chunk))
        body += chunk
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, "validation", f"The request body exceeds the payload limit of {limit} bytes")
