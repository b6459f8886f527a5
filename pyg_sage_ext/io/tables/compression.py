"""Compressed files, by their suffix."""

import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec.compression import compr
from fsspec.utils import infer_compression


def get_format_suffix(path: Path) -> str:
    """Return the suffix of `path` without that of its compression, in lower case."""
    name = Path(path.name.lower())
    if name.suffix == ".zip" and path.is_file():
        return Path(_find_zip_member(path)).suffix.lower()
    return Path(name.stem).suffix if infer_compression(name.name) else name.suffix


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Yield the content of `path`. A damaged archive is a `ValueError`."""
    compression = infer_compression(path.name)
    member = {"filename": _find_zip_member(path)} if compression == "zip" else {}
    with path.open("rb") as raw:
        try:
            with compr[compression](raw, mode="rb", **member) as file:
                yield file
        except Exception as error:
            # Each codec has its own exception, and gzip's and bz2's is an `OSError` without errno.
            is_codec_error = isinstance(
                error, EOFError | zlib.error | lzma.LZMAError | zipfile.BadZipFile
            )
            is_codec_error |= type(error).__name__ == "ZstdError"
            if not (is_codec_error or (isinstance(error, OSError) and error.errno is None)):
                raise
            raise ValueError(f"{path} is truncated or is not a {compression} file") from error


def decompress_file(path: Path, directory: Path) -> Path:
    """Return `path`, or if it is compressed, a decompressed copy in `directory`."""
    if path.is_dir() or infer_compression(path.name) is None:
        return path
    descriptor, name = tempfile.mkstemp(get_format_suffix(path), dir=directory)
    with open(descriptor, "wb") as copy, open_decompressed(path) as file:  # noqa: PTH123
        shutil.copyfileobj(file, copy)
    return Path(name)


def _find_zip_member(path: Path) -> str:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated or is not a zip file")
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not (n.endswith("/") or n.startswith("__MACOSX"))]
    if len(names) != 1:
        raise ValueError(f"{path} holds {len(names)} files, {names[:5]}: unpack it, and pass one")
    return names[0]
