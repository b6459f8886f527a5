"""Allocation, tiles, raw bytes and file mappings."""

import math
import mmap
import os
import sys
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.cpu.runtime import as_array

_MAP_NORESERVE = 0x4000


def allocate_like(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialised tensor on the device of `like`, and by default of its dtype."""
    if torch.compiler.is_compiling():
        return like.new_empty(shape, dtype=dtype)
    return get_backend(like).allocate_tensor(shape, dtype or like.dtype, like.device)


def iter_tiles(row_count: int, like: Tensor) -> Iterator[slice]:
    """Yield the row ranges of tiles."""
    step = get_backend(like).TUNING.tile_rows
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def as_bytes(tensor: Tensor) -> memoryview:
    """Return the values in row-major order, for any dtype and device."""
    values = tensor.cpu().contiguous()
    return as_array(values.as_strided((values.numel(),), (1,)).view(torch.uint8)).data


def map_private(file: IO[bytes], dtype: torch.dtype) -> Tensor:
    """Map a whole file copy-on-write, so that neither it nor a forked process sees a change."""
    if os.fstat(file.fileno()).st_size == 0:
        return torch.empty(0, dtype=dtype)
    options: dict[str, Any] = {"access": mmap.ACCESS_COPY}
    if sys.platform == "linux":
        options = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE}
    return torch.frombuffer(mmap.mmap(file.fileno(), 0, **options), dtype=dtype)


class RowBuffer:
    """Collects one or more chunks of `row_count` rows in all, in memory or in a temporary file.

    The result fills its storage: `torch.save` writes a whole storage, and safetensors' `save_model`
    rejects a part of one.
    """

    def __init__(self, row_count: int, spare_rows: int = 0) -> None:
        self._capacity, self._start = row_count + spare_rows, 0
        self._file: IO[bytes] | None = None
        self._rows: Tensor | None = None

    def append_rows(self, chunk: Tensor) -> None:
        is_exact = chunk.nbytes == chunk.untyped_storage().nbytes()
        if self._rows is None and len(chunk) == self._capacity and is_exact:
            self._rows = chunk
            return
        if self._rows is None:
            shape = self._capacity, *chunk.shape[1:]
            if math.prod(shape) * chunk.element_size() > get_backend(chunk).TUNING.max_buffer_bytes:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `to_tensor`)
                self._rows = chunk.new_empty(shape, device="meta")
            else:
                self._rows = get_backend(chunk).allocate_tensor(
                    shape, chunk.dtype, chunk.device, is_exact=True
                )
        if self._file is None:
            self._rows[self._start : self._start + len(chunk)] = chunk
        else:
            self._file.write(as_bytes(chunk))
        self._start += len(chunk)

    def to_tensor(self) -> Tensor:
        """Return all rows, followed by the uninitialised spare rows."""
        assert self._rows is not None
        if self._file is None:
            return self._rows
        with self._file as file:
            file.truncate(self._rows.nbytes)
            return map_private(file, self._rows.dtype).view(self._rows.shape)


def concat_chunks(chunks: Iterable[Tensor], row_count: int, spare_rows: int = 0) -> Tensor:
    """Concatenate `chunks` through a `RowBuffer`."""
    return concat_chunk_dicts(({None: chunk} for chunk in chunks), row_count, spare_rows)[None]


def concat_chunk_dicts[Key](
    chunks: Iterable[Mapping[Key, Tensor]], row_count: int, spare_rows: int = 0
) -> dict[Key, Tensor]:
    """Concatenate the tensors under each key of `chunks`."""
    buffers: dict[Key, RowBuffer] = defaultdict(lambda: RowBuffer(row_count, spare_rows))
    for chunk in chunks:
        for key, rows in chunk.items():
            buffers[key].append_rows(rows)
    return {key: buffer.to_tensor() for key, buffer in buffers.items()}


def compute_checksum(*tensors: Tensor | None) -> int:
    """Return the CRC-32 of the values of all `tensors` that are not `None`."""
    checksum = 0
    for tensor in tensors:
        checksum = checksum if tensor is None else zlib.crc32(as_bytes(tensor), checksum)
    return checksum
