"""What a check reports. A check that fails raises SetupError instead."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "skip", "fail"]


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.detail.rstrip('.')}. Fix: {self.fix}" if self.fix else self.detail


def ok(detail: str) -> Finding:
    return Finding("ok", detail)


def warn(detail: str, fix: str | None = None) -> Finding:
    return Finding("warn", detail, fix)


def skip(detail: str) -> Finding:
    return Finding("skip", detail)
