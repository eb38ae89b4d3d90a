"""Who sent a request: whose prefixes it may reuse, and whose share of the server it counts against."""

import asyncio
import hashlib
import secrets
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from launcher.front.core.memory_budget import Reserve
from launcher.http_config import HttpConfig

_CACHE_KEYS = ("prompt_cache_key", "cache_salt")
_USER_KEYS = ("user", "safety_identifier")
IDENTIFYING_KEYS = frozenset({*_CACHE_KEYS, *_USER_KEYS, "metadata"})  # every body may have them

# Replicas are chosen by a checksum that starts from the scope, so no client may know another's.
_SECRET = secrets.token_bytes(16)


@dataclass(eq=False)
class Caller:
    """One for each request."""

    scope: str
    owners: tuple[Hashable, ...]  # its address, its user at that address, and the request itself
    reserve_output: Reserve
    displaced: "asyncio.Future[None]" = field(default_factory=asyncio.Future)  # once it has lost its place
    has_output: bool = False  # then it is neither displaced nor refused a place

    @classmethod
    def of(cls, config: HttpConfig, address: str, body: object, reserve_output: Reserve) -> "Caller":
        fields = body if isinstance(body, dict) else {}
        metadata = fields.get("metadata")
        user = _given(fields, _USER_KEYS) | _given(
            metadata if isinstance(metadata, dict) else {}, ["user_id"]
        )
        if config.prefix_scope == "shared":
            scope = _digest(salt) if (salt := _given(fields, ["cache_salt"])) else ""
        else:  # there is only one key, so with it every address is the same caller
            scope = _digest([None if config.api_key else address, _given(fields, _CACHE_KEYS) or user])
        return cls(scope, (address, (address, _digest(user)), object()), reserve_output)


def _given(fields: dict[str, object], keys: Iterable[str]) -> dict[str, object]:
    return {key: fields[key] for key in keys if fields.get(key) not in (None, "")}


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16, key=_SECRET).hexdigest()
