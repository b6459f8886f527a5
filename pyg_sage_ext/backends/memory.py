"""The memory of a GPU: how much is free, and copies into it that do not wait for it."""

import functools
import math

import torch
from torch import Tensor

# torch keeps pinned memory for reuse, so a larger tensor is copied directly.
_MAX_PINNED_BYTES = 1 << 30


def get_free_bytes(device: torch.device) -> float:
    """Return what torch can still allocate on `device`. The host's memory counts as unlimited."""
    if device.type != "cuda":
        return math.inf
    # The free blocks of a CUDA graph's private pool serve that graph alone.
    cached = sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index and not any(segment["segment_pool_id"])
    )
    return torch.cuda.mem_get_info(device)[0] + cached


def transfer_tensor(
    tensor: Tensor, device: torch.device | str, index: Tensor | None = None
) -> Tensor:
    """Return `tensor`, or its rows `index`, on `device`.

    From the host to a GPU, they pass through pinned memory on a stream of their own. So the host
    continues at once, and the copy overlaps the kernels that are queued already.
    """
    shape = tensor.shape if index is None else (len(index), *tensor.shape[1:])
    is_staged = tensor.is_cpu and torch.device(device).type == "cuda" and not tensor.requires_grad
    if not is_staged or math.prod(shape) * tensor.element_size() > _MAX_PINNED_BYTES:
        return (tensor if index is None else tensor.index_select(0, index)).to(device)
    pinned = torch.empty(shape, dtype=tensor.dtype, pin_memory=True)
    if index is None:
        pinned.copy_(tensor)
    else:
        torch.index_select(tensor, 0, index, out=pinned)
    consumer = torch.cuda.current_stream(device)
    with torch.cuda.stream(stream := get_side_stream(consumer.device)):
        out = pinned.to(consumer.device, non_blocking=True)
    consumer.wait_stream(stream)
    out.record_stream(consumer)
    return out


@functools.cache
def get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream on which the next batch is prepared during a step."""
    return torch.cuda.Stream(device)


def stage_on_host(tensor: Tensor) -> Tensor:
    """Return `tensor` on the host: from a GPU in pinned memory, which is several times faster."""
    if not tensor.is_cuda or tensor.nbytes > _MAX_PINNED_BYTES:
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
