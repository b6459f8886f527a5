"""CUDA graphs on the CPU: a recording of torch's ops, with every Python value fixed."""

import functools
import importlib.util
import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pyg_sage_ext.backends import load_backend

aten = torch.ops.aten
_READING_OPS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.isin,
    aten.masked_select,
}


def is_host_read(op, args, kwargs):
    """Whether the op would wait for a GPU."""
    packet = op.overloadpacket
    is_masked = packet in (aten.index, aten.index_put_) and any(
        index is not None and index.dtype == torch.bool for index in args[1]
    )
    is_unsized = packet is aten.repeat_interleave and kwargs.get("output_size") is None
    return packet in _READING_OPS or is_masked or is_unsized


def find_package_caller():
    """Return the name of the package's innermost function on the stack, if there is one."""
    frames = [frame for frame in traceback.extract_stack() if "/pyg_sage_ext/" in frame.filename]
    return frames[-1].name if frames else None


class RecordedCall(TorchDispatchMode):
    """`CapturedCall`'s interface. An op that a capture forbids is an error."""

    active = None

    def __init__(self, function, device, sibling=None):
        super().__init__()
        self.calls, RecordedCall.active = [], self
        try:
            with self:
                self.output = function()
        finally:
            RecordedCall.active = None
        self.has_run = True  # Unlike a capture, a recording runs. It stands for the first replay.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_host_read(op, args, kwargs) or op.overloadpacket is aten.lift_fresh:
            # This one computes the steps' sizes from constants on the host.
            assert find_package_caller() == "pack_sequences", op
        output = op(*args, **kwargs)
        self.calls.append((op, args, kwargs, output))
        return output

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, output in () if self.has_run else self.calls:
            for old, new in zip(tree_leaves(output), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)
        self.has_run = False

    start_replay = replay

    def finish_replay(self, values):
        return values.tolist()


def emulate_capture(monkeypatch):
    """Let steps be replayed on the CPU. A recording holds each Triton launch as one call.

    So it does for `reference`'s samplers, which stand for Triton's where those would be too slow.
    """

    def run_opaque(function, *args, **kwargs):
        if RecordedCall.active is not None:
            RecordedCall.active.calls.append((function, args, kwargs, None))
        with _disable_current_modes():
            function(*args, **kwargs)

    backend = load_backend("reference")
    targets = [(backend, "sample_uniform"), (backend, "sample_by_key")]
    if importlib.util.find_spec("triton"):
        targets += [
            (importlib.import_module("pyg_sage_ext.backends.cuda.runtime"), "launch_kernel")
        ]
    for owner, name in targets:
        monkeypatch.setattr(owner, name, functools.partial(run_opaque, getattr(owner, name)))
    monkeypatch.setattr("pyg_sage_ext.backends.capture.CapturedCall", RecordedCall)
