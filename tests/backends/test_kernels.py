"""Every kernel of every backend against `reference`, on the same inputs."""

import copy
import itertools

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_sage_ext.backends import cpu, get_backend, load_backend, reference
from pyg_sage_ext.backends.cpu import runtime, spmm
from pyg_sage_ext.backends.cpu.codegen import HAS_AVX512
from pyg_sage_ext.backends.rows import RowSelection
from tests.kernel_arguments import make_kernel_arguments
from tests.processes import run_python

KERNEL_NAMES = sorted(
    set(cpu.__all__) - {"TUNING", "allocate_tensor", "prefetch_rows", "should_scatter"}
)
FEATURE_KERNEL_NAMES = [
    "accumulate_linear_grad",
    "compute_pool_weight_grad",
    "multiply_rows",
    "spmm_forward",
]


def assert_kernel_equals_reference(name, *sizes, feature_dtype=torch.float32):
    arguments, results = make_kernel_arguments(*sizes, feature_dtype)[name], []
    for kernel in getattr(get_backend(torch.empty(0)), name), getattr(reference, name):
        copied = copy.deepcopy(arguments)
        output = kernel(*copied)
        results.append([output, [value for value in copied if isinstance(value, torch.Tensor)]])
    assert getattr(load_backend("cpu"), name) is not getattr(reference, name)
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", KERNEL_NAMES)
@pytest.mark.parametrize("backend", ["cpu", "cpu-tiled", "cpu-gemm"], indirect=True)
@given(st.integers(1, 40), st.integers(1, 300), st.sampled_from([16, 17, 130]), st.booleans())
def test_kernel_equals_reference(name, backend, num_dst, num_edges, channels, flag):
    assert_kernel_equals_reference(name, num_dst, num_edges, channels, flag)


@pytest.mark.parametrize("name", FEATURE_KERNEL_NAMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", ["cpu-gemm"], indirect=True)
def test_kernel_reads_16_bit_features(name, dtype, backend, monkeypatch):
    monkeypatch.setattr(reference, "_MAX_TILE_SIZE", 2000)
    for channels, flag in itertools.product([5, 16, 17, 130], [False, True]):
        assert_kernel_equals_reference(name, 40, 300, channels, flag, feature_dtype=dtype)


def assert_every_value_is_widened_exactly(dtype):
    for channels in 1, 16:  # Scalars and vectors.
        x = torch.arange(1 << 16).short().view(dtype).view(-1, channels)
        out, ptr = torch.empty(x.shape), torch.arange(len(x) + 1)
        cpu.spmm_forward(out, RowSelection(x), ptr, ptr[:-1].int(), None, None)
        torch.testing.assert_close(out, x.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_widened_exactly(dtype):
    assert_every_value_is_widened_exactly(dtype)


def test_every_float16_value_is_widened_exactly_without_f16c(monkeypatch):
    monkeypatch.setattr("pyg_sage_ext.backends.cpu.codegen._HAS_F16C", False)
    uncached_kernel = numba.njit(spmm._spmm_forward_kernel.py_func)
    monkeypatch.setattr(spmm, "_spmm_forward_kernel", uncached_kernel)
    assert_every_value_is_widened_exactly(torch.float16)


@pytest.mark.skipif(not HAS_AVX512, reason="the other tests run with this vector width")
def test_kernels_equal_reference_without_avx512(tmp_path):
    script = """
from pyg_sage_ext.backends import use_backend
from pyg_sage_ext.backends.cpu.codegen import VECTOR_LANES
from tests.backends.test_kernels import assert_kernel_equals_reference
assert VECTOR_LANES == 8
with use_backend("cpu", min_gemm_rows=1):
    for name in "spmm_forward", "multiply_rows", "segment_max_forward", "compute_pool_weight_grad":
        for channels in 16, 17, 130:
            assert_kernel_equals_reference(name, 40, 300, channels, True)
"""
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    process = run_python("-c", script, env=avx2 | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("has_openmp", [True, False])
def test_parallel_for_runs_each_thread_and_propagates_errors(has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(runtime, "_GOMP_PARALLEL", None)

    def fill_or_raise(thread, thread_count, out):
        out[thread] = thread_count

    out = torch.zeros(3)
    runtime.parallel_for(fill_or_raise, 3, out)
    assert out.tolist() == [3, 3, 3]
    with pytest.raises(IndexError):
        runtime.parallel_for(fill_or_raise, 4, out)
