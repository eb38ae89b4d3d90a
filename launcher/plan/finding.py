"""What a check reports. A check that fails raises SetupError instead."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from shard.types import SetupError

Status = Literal["ok", "warn", "skip", "fail"]
T = TypeVar("T")


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.detail.rstrip('.')}. Fix: {self.fix}" if self.fix else self.detail


class Findings(dict[str, Finding]):
    """By the name of each check."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.values() if finding.status == "fail"]

    def attempt(self, name: str, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except SetupError as error:
            self[name] = Finding("fail", error.cause, error.fix)
            return None

    def check(self, name: str, check: Callable[[], Finding]) -> bool:
        if finding := self.attempt(name, check):
            self[name] = finding
        return finding is not None

    def raise_failures(self) -> None:
        """All as one error."""
        if len(failures := self.failures) == 1:
            raise SetupError(failures[0].detail, failures[0].fix or "")
        if failures:
            raise SetupError(
                " ".join(f"({n}) {each.detail.rstrip('.')}." for n, each in enumerate(failures, 1)),
                " ".join(f"({n}) {each.fix}" for n, each in enumerate(failures, 1)),
            )


def ok(detail: str) -> Finding:
    return Finding("ok", detail)


def warn(detail: str, fix: str | None = None) -> Finding:
    return Finding("warn", detail, fix)


def skip(detail: str) -> Finding:
    return Finding("skip", detail)
