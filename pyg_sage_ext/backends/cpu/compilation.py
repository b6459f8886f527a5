"""Numba compilation, with an on-disk cache outside the package directory."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching


@functools.cache
def _hash_kernel_sources() -> str:
    """Return a digest of `backends/`, which defines every kernel and all that one inlines."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _SourceStampMixin:
    """Numba's own stamp covers one file, so it misses an edit to a function in another."""

    def get_source_stamp(self) -> str:
        return _hash_kernel_sources()


class _ConfiguredLocator(_SourceStampMixin, caching.UserProvidedCacheLocator):
    """Caches in `NUMBA_CACHE_DIR`."""


class _UserLocator(_SourceStampMixin, caching.UserWideCacheLocator):
    """Caches in the user's cache directory."""


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    # No in-tree locator: pip would leave its files behind, where they shadow the next install.
    _locator_classes = [_ConfiguredLocator, _UserLocator]  # noqa: RUF012


class _KernelCache(caching.FunctionCache):
    _impl_class = _KernelCacheImpl


def compile_kernel(function: Callable[..., Any], allocates: bool = False) -> Callable[..., Any]:
    """Compile `function` on its first call, as a serial kernel that releases the GIL.

    Numba's thread pool is not used: it kills forked loader workers and overwrites torch's
    thread count. Only a kernel with `allocates=True` counts references and may allocate an array,
    and an array may be returned only between kernels with the same setting. Counting costs an
    atomic instruction for each view, which doubled the time of the segment maximum on Zen 5.
    """
    dispatcher: Any = numba.njit(  # type: ignore[call-overload]  # Its stub omits `_nrt`.
        function, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy", _nrt=allocates
    )
    with suppress(RuntimeError):  # No cache directory is writable.
        dispatcher._cache = _KernelCache(function)
    return dispatcher


compile_allocating_kernel = functools.partial(compile_kernel, allocates=True)
