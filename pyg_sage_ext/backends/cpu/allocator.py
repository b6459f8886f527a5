"""Allocation of large CPU tensors: huge pages, and reuse of storage that no tensor refers to."""

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Sequence

import psutil
import torch
from torch import Tensor, UntypedStorage

from pyg_sage_ext.backends.cpu.runtime import TUNING

# The pool never keeps more than this alive. A large LSTM step has 2 GiB of activations, and takes
# up to a third longer if their pages are faulted in again.
_MAX_POOL_BYTES = min(psutil.virtual_memory().total // 8, 4 << 30)
# An allocation scans the blocks, among which are all the outputs that a caller has kept.
_MAX_POOL_BLOCKS = 256


def _allocate_storage(size: int) -> UntypedStorage:
    storage = UntypedStorage(size, device="cpu")
    if sys.platform == "linux":
        padding = -storage.data_ptr() % mmap.PAGESIZE
        address = ctypes.c_void_p(storage.data_ptr() + padding)
        length = ctypes.c_size_t(max(size - padding, 0))
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_HUGEPAGE)
    return storage


def _wrap_storage(storage: UntypedStorage, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload]


class _Block:
    """A storage that the pool owns. It is torch's own, so tensors on it can be resized."""

    def __init__(self, size: int) -> None:
        # `torch.load` rejects a storage that is not a whole number of elements, of any dtype.
        size += -size % torch.complex128.itemsize
        self.size, self.storage = size, _allocate_storage(size)
        self.idle_references = self.count_references()

    def count_references(self) -> tuple[int, int]:
        """Return the storage's reference counts in C++ and in Python."""
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self.count_references() == self.idle_references

    def is_reusable(self) -> bool:
        """Whether no user has resized the storage, shared it or exported it to NumPy."""
        storage = self.storage
        return storage.nbytes() == self.size and storage.resizable() and not storage.is_shared()


class _Pool:
    """Blocks in order of last use. Idle ones may raise the peak memory by a quarter at most."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self.peak_bytes = 0
        self.lock = threading.Lock()

    def acquire_block(self, size: int) -> _Block:
        """Return an idle or new block of at least `size` bytes."""
        fitting = [block for block in self.blocks if size <= block.size <= 2 * size]
        for block in sorted(fitting, key=lambda block: block.size):
            if block.is_idle() and block.is_reusable():
                self.blocks.remove(block)
                self.blocks.append(block)
                return block
        return self._add_block(size + size // 16)  # The next batch may be slightly larger.

    def _add_block(self, size: int) -> _Block:
        """Return a new block, and release the oldest ones beyond the limits, idle ones first."""
        idle, busy = list[_Block](), list[_Block]()
        for block in self.blocks:
            (idle if block.is_idle() else busy).append(block)
        busy.append(new_block := _Block(size))
        self.peak_bytes = max(self.peak_bytes, sum(block.size for block in busy))
        self.blocks = [*filter(_Block.is_reusable, idle), *busy][-_MAX_POOL_BLOCKS:]
        capacity = min(1.25 * self.peak_bytes, _MAX_POOL_BYTES)
        excess = sum(block.size for block in self.blocks) - capacity
        while excess > 0:
            excess -= self.blocks.pop(0).size
        return new_block


_POOL = _Pool()


def allocate_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, is_exact: bool = False
) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if is_exact and size >= TUNING.min_pooled_bytes:
        return _wrap_storage(_allocate_storage(size), shape, dtype)
    # Never blocks: a fork may have copied the lock while another thread held it.
    if size < TUNING.min_pooled_bytes or not _POOL.lock.acquire(blocking=False):
        return torch.empty(shape, dtype=dtype, device=device)
    try:
        block = _POOL.acquire_block(size)
        # `torch.save` writes a whole storage, so no earlier values may remain past the end.
        ctypes.memset(block.storage.data_ptr() + size, 0, block.size - size)
        return _wrap_storage(block.storage, shape, dtype)
    finally:
        _POOL.lock.release()
