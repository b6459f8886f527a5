"""Reading ahead in a mapped file. A page fault alone would read one row at a time, and too much."""

import mmap
import sys
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends.cpu.compilation import compile_allocating_kernel, compile_kernel
from pyg_sage_ext.backends.cpu.runtime import (
    as_array,
    get_thread_count,
    get_thread_range,
    parallel_for,
)

# The rows that are tested. If 2% of a batch are not in memory, they show it 95 times in 100.
_PROBE_COUNT = 150
# Smaller matrices are left to the system's own read-ahead.
_MIN_BYTES = 1 << 26
_ADDRESS_RANGE = types.int64, types.int64
_madvise: Any = types.ExternalFunction("madvise", types.int32(*_ADDRESS_RANGE, types.int32))
_mincore: Any = types.ExternalFunction("mincore", types.int32(*_ADDRESS_RANGE, types.int64))
_PAGE, _WILLNEED = mmap.PAGESIZE, 3


def prefetch_rows(matrix: Tensor, index: Tensor) -> None:
    if sys.platform != "linux" or matrix.nbytes < _MIN_BYTES:
        return
    row_bytes, address = matrix.stride(0) * matrix.element_size(), matrix.data_ptr()
    probes = as_array(index)[:: len(index) // _PROBE_COUNT + 1]
    if not _are_resident(address + row_bytes * probes):
        starts = address + row_bytes * np.sort(as_array(index))
        parallel_for(_advise_kernel, get_thread_count(len(index) << 10), starts, row_bytes)


@compile_allocating_kernel
def _are_resident(addresses: NDArray) -> bool:
    status = np.ones(1, np.uint8)
    for address in addresses:
        _mincore(address & -_PAGE, 1, np.int64(status.ctypes.data))
        if status[0] & 1 == 0:
            return False
    return True


@compile_kernel
def _advise_kernel(thread: int, thread_count: int, starts: NDArray, row_bytes: int) -> None:
    """Request the pages of each run of adjoining rows. The requests do not wait for the disk."""
    first, last = get_thread_range(thread, thread_count, len(starts))
    run_start = first
    for i in range(first, last):
        end = (starts[i] + row_bytes + _PAGE - 1) & -_PAGE
        address = starts[run_start] & -_PAGE
        if i + 1 == last or starts[i + 1] & -_PAGE > end or end - address >= 1 << 17:
            _madvise(address, end - address, _WILLNEED)
            run_start = i + 1
