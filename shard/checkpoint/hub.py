"""One commit of a hub repository, in the hub library's own cache. That library loads only when needed."""

import glob
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from shard.artifact.cache import cache_root, is_writable, private_folder
from shard.system.environment import variable
from shard.system.files import bytes_in, some
from shard.types import SetupError

_PARALLEL_DOWNLOADS = 4
_LISTING_TIMEOUT = 15.0


@dataclass(frozen=True)
class HubAccess:
    token: str | None = field(default=None, repr=False)
    cache: str | None = None


@dataclass(frozen=True)
class Snapshot:
    repository: str
    revision: str
    sha: str
    files: frozenset[str]
    cache: Path
    access: HubAccess
    offline: bool = False  # `files` lists only what was downloaded earlier
    is_public: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict, compare=False)  # as far as the hub has said

    @property
    def folder(self) -> Path:
        return _storage(self.cache, self.repository) / "snapshots" / self.sha

    def holds(self, name: str) -> bool:
        return (self.folder / name).exists()

    def bytes_here(self, names: Iterable[str], since: float) -> int:
        """Of these files, and of whichever are being downloaded. A killed download leaves older ones."""
        parts = (_storage(self.cache, self.repository) / "blobs").glob("*.incomplete")
        begun = (path for path in parts if path.stat().st_mtime >= since)
        return bytes_in([*begun, *(self.folder / name for name in names)])

    def job(self, names: Iterable[str]) -> list[str]:
        """The module and arguments of a child that downloads the files."""
        return ["shard.jobs.download", self.repository, self.sha, str(self.cache), *names]

    def download(self, names: list[str]) -> None:
        if not (wanted := self._absent(names)):
            return
        from huggingface_hub import snapshot_download

        fix = f"check the network and the free space under {self.cache}, then start again."
        try:
            snapshot_download(
                self.repository,
                revision=self.sha,
                allow_patterns=list(map(glob.escape, wanted)),
                token=self.access.token,
                cache_dir=self.cache,
                endpoint=_endpoint(),
                max_workers=_PARALLEL_DOWNLOADS,
            )
        except Exception as error:
            cause = (
                f"Downloading {some(self._absent(wanted))} of {self.repository} failed: {_first_line(error)}"
            )
            raise _refusal(error, self.repository, self.revision, self.access) or SetupError(
                cause, fix
            ) from error
        if absent := self._absent(wanted):  # out of the hub's reach, the library returns whatever is here
            raise SetupError(f"The hub did not deliver {some(absent)} of {self.repository}", fix)

    def remember(self) -> None:
        """Make the revision name this commit offline. Call it once the weights are here."""
        if self.offline or self.revision == self.sha:
            return
        references = _references(_hub_cache(self.access), self.repository, self.revision)
        if _last_named(references) == self.sha:
            return
        for reference in references:  # the second is in our own cache, for when the first is read-only
            draft = reference.with_name(f".{reference.name}.{os.getpid()}")
            with suppress(OSError):
                reference.parent.mkdir(parents=True, exist_ok=True)
                draft.write_text(self.sha)
                draft.replace(reference)
            with suppress(OSError):
                draft.unlink()
            if _last_named(references) == self.sha:
                return
        if older := _last_named(references):
            raise SetupError(
                f"{self.revision} of {self.repository} is now {self.sha}, and {references[0]} cannot be "
                f"updated, so a start without the hub would serve {older}",
                f"free some space or make it writable, or pass --revision {self.sha}.",
            )
        logger.warning(f"Cannot write {references[0]}, which a start offline would need")

    def _absent(self, names: list[str]) -> list[str]:
        return [name for name in names if not self.holds(name)]


def open_snapshot(repository: str, revision: str | None, access: HubAccess) -> Snapshot:
    """Ask the hub what the revision holds; without an answer, use what was downloaded earlier."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.utils import disable_progress_bars

    if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:
        disable_progress_bars()
    revision = revision or "main"
    cache = _hub_cache(access)
    if constants.HF_HUB_OFFLINE:
        return _downloaded_earlier(repository, revision, cache, access, "HF_HUB_OFFLINE is set")
    try:
        info = HfApi(_endpoint()).model_info(
            repository, revision=revision, token=access.token, timeout=_LISTING_TIMEOUT, files_metadata=True
        )
    except Exception as error:  # each major version of the library has its own HTTP client and errors
        if refusal := _refusal(error, repository, revision, access):
            raise refusal from error
        why = f"the hub did not answer ({_first_line(error)})"
        return _downloaded_earlier(repository, revision, cache, access, why)
    sha = str(info.sha)
    if not os.path.isdir(_storage(cache, repository) / "snapshots" / sha) and not is_writable(cache):
        cache = cache_root() / "hub"
    if cache != Path(constants.HF_HOME, "hub") and not variable("HF_HOME"):
        # Xet keeps chunks and logs under the home folder, wherever the downloads themselves go.
        os.environ.setdefault("HF_XET_CACHE", str(private_folder("xet")))
    sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or ()}
    if info.private and is_writable(cache):
        _storage(cache, repository).mkdir(mode=0o700, exist_ok=True)
    return Snapshot(
        repository,
        revision,
        sha,
        frozenset(sizes),
        cache,
        access,
        is_public=not (info.private or info.gated),
        sizes=sizes,
    )


def _downloaded_earlier(repository: str, revision: str, cache: Path, access: HubAccess, why: str) -> Snapshot:
    sha = _last_named(_references(cache, repository, revision)) or revision
    for candidate in (cache, cache_root() / "hub"):
        folder = _storage(candidate, repository) / "snapshots" / sha
        if os.path.isdir(folder):
            logger.info(f"Using the copy of {repository} at {sha[:12]} in {candidate}: {why}")
            files = frozenset(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
            return Snapshot(repository, revision, sha, files, candidate, access, offline=True)
    raise SetupError(
        f"{repository} is not a folder, its revision {revision} is not in {cache}, and {why}",
        "pass a local folder or an exported artifact, or start once with the hub in reach.",
    )


def _hub_cache(access: HubAccess) -> Path:
    from huggingface_hub import constants

    return Path(os.path.expanduser(access.cache or constants.HF_HUB_CACHE)).absolute()


def _references(cache: Path, repository: str, revision: str) -> list[Path]:
    return [_storage(each, repository) / "refs" / revision for each in (cache, cache_root() / "hub")]


def _last_named(references: list[Path]) -> str | None:
    """The commit in the one that was written last."""
    latest = max(filter(os.path.isfile, references), key=os.path.getmtime, default=None)
    return latest.read_text().strip() if latest else None


def _refusal(error: Exception, repository: str, revision: str, access: HubAccess) -> SetupError | None:
    """The hub's own "no", as opposed to a failure to reach it."""
    from huggingface_hub import errors, get_token

    has_token = bool(access.token or get_token())
    with_token = "the token given" if has_token else "no token"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return SetupError(
            f"{repository} is gated, and the hub refuses it with {with_token}",
            "accept its terms on its hub page, and set HF_TOKEN to a token of that account.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return SetupError(
            f"{repository} has no revision {revision}", "pass one of its branches, tags or commits."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (
        401,
        403,
        404,
    ):
        return SetupError(
            f"{repository} is not a folder, and with {with_token} the hub shows no such model",
            "check the spelling; a private model needs HF_TOKEN, with the right to read it.",
        )
    return None


def _endpoint() -> str | None:
    return variable("HF_ENDPOINT").rstrip("/") or None


def _storage(cache: Path, repository: str) -> Path:
    return cache / f"models--{repository.replace('/', '--')}"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
