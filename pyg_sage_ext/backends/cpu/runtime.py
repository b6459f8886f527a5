"""The CPU's tuning, and the execution of kernels on torch's threads."""

import ctypes
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from pyg_sage_ext.backends.cpu.codegen import CACHE_LINE_FLOATS, HAS_AVX2, HAS_AVX512
from pyg_sage_ext.backends.cpu.compilation import compile_allocating_kernel, compile_kernel
from pyg_sage_ext.backends.formulas import hash_counter
from pyg_sage_ext.backends.tuning import Tuning

_IS_AMD = get_host_cpu_name().startswith("znver")


@dataclass
class CPUTuning(Tuning):
    # Elements below which waking a thread costs more than it saves.
    min_parallel_work: int = 1 << 18
    # `None` follows `torch.get_num_threads()`.
    max_thread_count: int | None = None
    # Below this size the C allocator reuses memory well enough.
    min_pooled_bytes: int = 1 << 20
    # Our own matrix product is used from this many rows on, up to `max_gemm_weight_size`. With AVX2
    # it is about a fifth faster than MKL on Zen 3, which repays packing the weight only later.
    min_gemm_rows: float = 64 if HAS_AVX512 else 1024 if HAS_AVX2 and _IS_AMD else math.inf
    # MKL, which `torch.mm` calls, leaves AVX-512 unused on AMD. On Skylake it is a fifth faster
    # than ours for 768 x 512 weights, as fast for 128 x 256, and a third slower for 100 x 100.
    max_gemm_weight_size: float = math.inf if _IS_AMD else 1 << 15


TUNING = CPUTuning(
    tile_rows=2048,  # A tile stays in cache, and its memory is reused without page faults.
    min_tiled_linear_work=1 << 25,
    min_fused_normalize_size=1 << 18,
    min_fused_layer_norm_size=1 << 17,
    min_sparse_grad_channels=16,
    max_buffer_bytes=1 << 30,
    prefers_layer_sampling=True,
    loss_check_interval=1,
    supports_workers=True,
)

# Kernels run on torch's OpenMP threads, where it has them. Those spin for milliseconds after each
# op, so other threads would compete with them for the cores.
_TORCH_LIBRARY = ctypes.CDLL(torch._C.__file__)
_GOMP_PARALLEL = getattr(_TORCH_LIBRARY, "GOMP_parallel", None)
_ThreadFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# A forked child would wait forever for OpenMP threads that exist only in its parent. Idle threads
# are therefore released before a fork, and both processes start new ones on demand.
_OMP_PAUSE_SOFT = 1
if hasattr(_TORCH_LIBRARY, "omp_pause_resource_all"):
    os.register_at_fork(before=lambda: _TORCH_LIBRARY.omp_pause_resource_all(_OMP_PAUSE_SOFT))

# Numba has no 16-bit floats, so a kernel takes their bits, and converts them with `widen_float`.
_BIT_DTYPES = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}

hash_counter_kernel = compile_kernel(hash_counter)


def as_array(tensor: Tensor) -> NDArray:
    """Return a NumPy view. `Tensor.numpy` alone would mark the storage as not resizable."""
    view = torch._C._from_dlpack(to_dlpack(tensor))
    return (view.view(_BIT_DTYPES[view.dtype]) if view.dtype in _BIT_DTYPES else view).numpy()


def get_thread_count(work: int) -> int:
    """Return the number of threads for a kernel that touches `work` elements."""
    limit = TUNING.max_thread_count or torch.get_num_threads()
    return max(1, min(limit, work // TUNING.min_parallel_work))


@compile_kernel
def get_thread_range(thread: int, thread_count: int, count: int) -> tuple[int, int]:
    """Return the (start, stop) of the items, out of `count`, that belong to `thread`."""
    return count * thread // thread_count, count * (thread + 1) // thread_count


@compile_kernel
def compute_dot(a: NDArray, b: NDArray) -> Any:
    total = a.dtype.type(0)
    for c in range(len(a)):
        total += a[c] * b[c]
    return total


def parallel_for(kernel: Callable[..., None], thread_count: int, *args: Any) -> None:
    """Call `kernel(thread, thread_count, *args)` on all threads, with tensors as arrays."""
    args = tuple([as_array(arg) if isinstance(arg, Tensor) else arg for arg in args])
    if thread_count == 1:
        return kernel(0, 1, *args)
    pending, errors = iter(range(thread_count)), []

    def run_pending(_: Any = None) -> None:
        try:
            for thread in pending:
                kernel(thread, thread_count, *args)
        except BaseException as error:
            errors.append(error)

    if _GOMP_PARALLEL is None:
        with ThreadPoolExecutor(thread_count) as pool:
            pool.map(run_pending, range(thread_count))
    else:
        _GOMP_PARALLEL(_ThreadFunction(run_pending), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


@compile_allocating_kernel
def allocate_aligned(row_count: int, width: int) -> NDArray:
    """Return a float32 matrix of zeros that starts at a cache line."""
    storage = np.zeros(row_count * width + CACHE_LINE_FLOATS, np.float32)
    start = -np.int64(storage.ctypes.data // 4) % CACHE_LINE_FLOATS
    return storage[start : start + row_count * width].reshape(row_count, width)
