"""File writes that survive a crash, a full disk and a second process."""

import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

PathLike = str | os.PathLike[str]

_TEMPORARY_PREFIX = "pyg-sage-"


class LockedError(FileExistsError):
    """Another process or thread is writing to the same path."""


def to_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def reject_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists: choose another path, or pass `overwrite=True`")


def flush_file(path: Path) -> None:
    """Wait until the file is on the disk. A full disk raises here at the latest."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Be the only writer of `path`, or raise `LockedError`. The lock ends with its process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.with_name(f".{path.name}.lock")
    lock = FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise LockedError(f"{path} is locked: another run is writing it") from None
    try:
        yield
    finally:
        # Removed while it is held: filelock rejects a lock on a file that has been unlinked.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. The caller holds `lock_path`."""
    for stale_path in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        stale_path.unlink()
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        flush_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic_file(path: PathLike, overwrite: bool = True) -> Iterator[Path]:
    """Lock `path`, and yield a temporary path that replaces it on success."""
    path = to_path(path)
    with lock_path(path):
        reject_overwrite(path, overwrite)
        with replace_file(path) as temporary_path:
            yield temporary_path


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a directory in `TMPDIR`, after deleting those that killed processes left there."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY_PREFIX}*/.owner"):
        with suppress(OSError), lock_path(marker):
            shutil.rmtree(marker.parent)
    # Another process in that loop may add its lock file during the cleanup, and then ends it.
    with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, ignore_cleanup_errors=True) as name:
        marker = Path(name, ".owner")
        with lock_path(marker):
            marker.touch()  # Only now, so that a marker with a free lock always means a dead owner.
            yield Path(name)
            marker.unlink()
