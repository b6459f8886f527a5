"""Directories of data files under one JSON manifest: saved models and graph directories.

Each write gives its files new names and replaces the manifest last. So at any moment the directory
holds one complete version, or none.
"""

import json
import secrets
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyg_sage_ext.io.atomic import (
    PathLike,
    flush_file,
    lock_path,
    reject_overwrite,
    replace_file,
    to_path,
)

_TOKEN_PATTERN = "[0-9a-f]" * 12


@dataclass
class Manifest:
    """A directory's settings, and the paths of its files by their logical names."""

    directory: Path
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)

    def add_file(self, name: str) -> Path:
        """Return a new path for the file `name`."""
        self.files[name] = self.directory / name.replace(".", f"-{secrets.token_hex(6)}.")
        return self.files[name]


@dataclass(frozen=True)
class StorageFormat:
    """One kind of directory. `file_names` are the logical names of all files that it may hold."""

    description: str
    manifest_name: str
    version: int
    file_names: tuple[str, ...]

    def lock_directory(self, directory: PathLike) -> AbstractContextManager[None]:
        return lock_path(to_path(directory) / self.manifest_name)

    @contextmanager
    def open_writer(
        self, directory: PathLike, overwrite: bool, is_locked: bool = False
    ) -> Iterator[Manifest]:
        """Yield a manifest to publish on success. With `is_locked`, the caller holds the lock."""
        manifest = Manifest(to_path(directory))
        with nullcontext() if is_locked else self.lock_directory(directory):
            reject_overwrite(manifest.directory / self.manifest_name, overwrite)
            self._delete_unlisted_files(manifest.directory)
            try:
                yield manifest
                files = {}
                for name, path in manifest.files.items():
                    flush_file(path)
                    files[name] = {"file": path.name, "crc32": _compute_file_checksum(path)}
                document = {"format_version": self.version, "files": files, **manifest.settings}
                with replace_file(manifest.directory / self.manifest_name) as temporary_path:
                    temporary_path.write_text(json.dumps(document, indent=1), encoding="utf-8")
            finally:
                self._delete_unlisted_files(manifest.directory)

    def _delete_unlisted_files(self, directory: Path) -> None:
        """Delete the files of earlier, failed and killed writes, unless the manifest is damaged."""
        with suppress(ValueError, LookupError, TypeError):
            path = directory / self.manifest_name
            entries = json.loads(path.read_bytes())["files"] if path.exists() else {}
            listed = {entries[name]["file"] for name in entries}
            for name in self.file_names:
                for path in directory.glob(name.replace(".", f"-{_TOKEN_PATTERN}.")):
                    if path.name not in listed:
                        path.unlink()

    @contextmanager
    def open_reader(self, directory: PathLike) -> Iterator[Manifest]:
        """Yield the verified manifest. A missing or invalid setting is reported as damage."""
        directory, description = to_path(directory), self.description
        if not (manifest_path := directory / self.manifest_name).is_file():
            raise FileNotFoundError(f"{directory} holds no {description}: no {self.manifest_name}")
        try:
            settings = json.loads(manifest_path.read_bytes())
            if not 1 <= (version := settings["format_version"]) <= self.version:
                raise ValueError(
                    f"The {description} in {directory} has format version {version}, "
                    f"and this release reads up to {self.version}. Upgrade pyg-sage-ext."
                )
            files = {}
            for name, entry in settings["files"].items():
                files[name] = path = directory / Path(entry["file"]).name
                if not path.is_file() or _compute_file_checksum(path) != entry["crc32"]:
                    raise RuntimeError(f"{path.name} is missing, truncated or changed")
            yield Manifest(directory, settings, files)
        except (json.JSONDecodeError, UnicodeError, LookupError, TypeError, RuntimeError) as error:
            cause = f"{self.manifest_name} lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"The {description} in {directory} is damaged: {cause}") from error


def _compute_file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
