"""One commit of a hub repository, in the hub library's own cache. That library loads only when needed."""

import glob
import os
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from shard.artifact.cache import cache_root, is_writable
from shard.environment import variable
from shard.files import some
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

    @property
    def folder(self) -> Path:
        return _storage(self.cache, self.repository) / "snapshots" / self.sha

    @property
    def blobs(self) -> Path:
        return _storage(self.cache, self.repository) / "blobs"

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
        reference = _storage(self.cache, self.repository) / "refs" / self.revision
        if not self.offline and self.revision != self.sha and is_writable(reference.parent):
            draft = reference.with_name(f".{reference.name}.{os.getpid()}")
            try:
                draft.write_text(self.sha)
                draft.replace(reference)
            except OSError as error:
                draft.unlink(missing_ok=True)
                logger.warning(
                    f"Cannot write {reference} ({error.strerror}), which a start offline would need"
                )

    def _absent(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]


def open_snapshot(repository: str, revision: str | None, access: HubAccess) -> Snapshot:
    """Ask the hub what the revision holds; without an answer, use what was downloaded earlier."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.utils import disable_progress_bars

    if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:
        disable_progress_bars()
    revision = revision or "main"
    cache = Path(os.path.expanduser(access.cache or constants.HF_HUB_CACHE)).absolute()
    if constants.HF_HUB_OFFLINE:
        return _downloaded_earlier(repository, revision, cache, access, "HF_HUB_OFFLINE is set")
    try:
        info = HfApi(_endpoint()).model_info(
            repository, revision=revision, token=access.token, timeout=_LISTING_TIMEOUT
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
        os.environ.setdefault("HF_XET_CACHE", str(cache_root() / "xet"))
    files = frozenset(sibling.rfilename for sibling in info.siblings or ())
    return Snapshot(repository, revision, sha, files, cache, access)


def _downloaded_earlier(repository: str, revision: str, cache: Path, access: HubAccess, why: str) -> Snapshot:
    for candidate in (cache, cache_root() / "hub"):
        storage = _storage(candidate, repository)
        reference = storage / "refs" / revision
        sha = reference.read_text().strip() if os.path.isfile(reference) else revision
        folder = storage / "snapshots" / sha
        if os.path.isdir(folder):
            logger.info(f"Using the copy of {repository} in {candidate}: {why}")
            files = frozenset(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
            return Snapshot(repository, revision, sha, files, candidate, access, offline=True)
    raise SetupError(
        f"{repository} is not a folder, its revision {revision} is not in {cache}, and {why}",
        "pass a local folder or an exported artifact, or start once with the hub in reach.",
    )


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
