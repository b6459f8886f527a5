"""The Triton kernels against `reference`: on a GPU, or else in Triton's interpreter."""

import importlib
import itertools
import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pyg_sage_ext.backends import load_backend, reference, use_backend
from tests.helpers import (
    LAYERS,
    assert_same_function,
    compute_reference,
    make_random_edges,
)
from tests.kernel_arguments import make_kernel_arguments
from tests.processes import run_python

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
FULL_PRECISION = [
    "fill_random_bits",
    "relu_normalize_backward",
    "relu_normalize_forward",
    "sample_by_key",
    "sample_cumulative",
    "sample_uniform",
    "sample_walk_step",
    "sample_weighted",
]
# The other kernels, with the positions of the arguments that may have 16 bits.
HALF_ARGUMENTS = {
    "lstm_cell_backward": [0, 3],
    "lstm_cell_forward": [0, 1],
    "recompute_hidden": [0],
    "segment_max_backward": [0],
    "segment_max_forward": [0],
    "spmm_backward": [0],
    "spmm_forward": [1],
}
CASES = [(name, torch.float32) for name in FULL_PRECISION]
CASES += itertools.product(HALF_ARGUMENTS, [torch.float32, torch.bfloat16, torch.float16])


def convert_tensors(value, *arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(*arguments, copy=True), value)


def make_case(name, dtype, *sizes):
    arguments = list(make_kernel_arguments(*sizes)[name])
    for position in HALF_ARGUMENTS.get(name, ()):
        arguments[position] = convert_tensors(arguments[position], dtype)
    return arguments


def test_every_kernel_has_a_case():
    module = importlib.import_module("pyg_sage_ext.backends.cuda")
    assert set(module.__all__) == {*FULL_PRECISION, *HALF_ARGUMENTS, "TUNING", "should_scatter"}


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 16, False), (9, 12, 17, True), (9, 90, 17, False), (2, 150, 130, True)],
    ids=str,
)
def test_kernel_equals_reference(name, dtype, sizes, monkeypatch):
    monkeypatch.setattr("pyg_sage_ext.backends.cuda.segment.CHUNK_EDGES", 4)  # Makes hubs.
    monkeypatch.setattr("pyg_sage_ext.backends.cuda.sampling._BLOCK_KEYS", 32)
    arguments = make_case(name, dtype, *sizes)
    if name == "lstm_cell_forward":  # Padding.
        arguments[2][1:2] = -1
    actual = convert_tensors(arguments, DEVICE)
    expected = tree_map_only(
        torch.Tensor, lambda t: t.float() if t.dtype == dtype else t, arguments
    )
    outputs = getattr(load_backend("cuda"), name)(*actual), getattr(reference, name)(*expected)
    results = [
        [value for value in tree_leaves([output, values]) if isinstance(value, torch.Tensor)]
        for output, values in zip(outputs, (actual, expected), strict=True)
    ]
    tolerance = max(2e-5, torch.finfo(dtype).eps)
    torch.testing.assert_close(
        *results, atol=tolerance, rtol=tolerance, check_device=False, check_dtype=False
    )


def test_the_maximum_keeps_nan_and_infinity():
    x = torch.tensor(
        [[-torch.inf, 1, torch.inf], [-torch.inf, torch.nan, torch.nan]], device=DEVICE
    )
    ptr, col = torch.tensor([0, 2], device=DEVICE), torch.tensor([0, 1], device=DEVICE)
    out, argmax = load_backend("cuda").segment_max_forward(x, ptr, col, False, True)
    torch.testing.assert_close(out[0], x[1], equal_nan=True)
    assert argmax.tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_layers_follow_the_formula(name, is_deterministic, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: is_deterministic)
    if is_deterministic:
        for kernel in "_spmm_backward_kernel", "_segment_max_backward_kernel":
            monkeypatch.setattr(f"pyg_sage_ext.backends.cuda.scatter.{kernel}", None)
    conv, x = LAYERS[name](3, 4).to(DEVICE), torch.randn(8, 3, device=DEVICE, requires_grad=True)
    edge_index = make_random_edges(8, 7, 20).unique(dim=1).to(DEVICE)
    with use_backend("cuda"), torch.backends.cudnn.flags(enabled=False):
        expected = compute_reference(conv, x, x, edge_index)
        assert_same_function(conv(x, edge_index), expected, [x, *conv.parameters()])


def compile_kernels():
    """Compile each launch for two architectures instead of running it, and print its name."""
    from triton import compile as compile_source
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    def compile_launch(kernel, grid, *args, num_warps=4, **constants):
        values = dict(zip(kernel.arg_names, args, strict=False))
        # As in a launch, `None` and 1 become constants.
        constants |= {
            name: v for name, v in values.items() if not torch.is_tensor(v) and v in (None, 1)
        }
        signature = {
            name: "constexpr" if name in constants else mangle_type(values[name])
            for name in kernel.arg_names
        }
        for architecture in 80, 90:
            source, target = (
                ASTSource(kernel, signature, constants),
                GPUTarget("cuda", architecture, 32),
            )
            assert compile_source(source, target, {"num_warps": num_warps}).asm["cubin"]
        print(kernel.__name__)

    importlib.import_module("pyg_sage_ext.backends.cuda.runtime").launch_kernel = compile_launch
    for name, dtype in CASES:
        for sizes in [(9, 90, 17, True), (1, 1, 4, False)][: 1 + (dtype == torch.float32)]:
            getattr(load_backend("cuda"), name)(*make_case(name, dtype, *sizes))


def test_kernels_compile_for_sm_80_and_sm_90():
    script = "from tests.backends.test_triton import compile_kernels; compile_kernels()"
    process = run_python("-W", "ignore", "-c", script, env={"TRITON_INTERPRET": "0"})
    assert process.returncode == 0, process.stdout
    source = "".join(p.read_text() for p in (Path(reference.__file__).parent / "cuda").glob("*.py"))
    assert set(process.stdout.split()) == set(re.findall(r"def (_\w+_kernel)\(", source))
