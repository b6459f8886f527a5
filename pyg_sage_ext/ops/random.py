"""Counter-based random numbers: a value depends on its seed and its counter alone."""

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.cpu.runtime import hash_counter_kernel
from pyg_sage_ext.backends.formulas import MAX_HASH, Seed


def derive_seed[Value: (int, Tensor, Seed)](seed: Value, *counters: int) -> Value:
    """Return an independent seed for each sequence of `counters`. `seed` counts modulo 2**64."""
    if isinstance(seed, Tensor):
        for counter in counters:
            seed = generate_random_bits(seed, 1, seed.device, counter)[0]
        return seed
    seed = (int(seed) + 2**63) % 2**64 - 2**63
    for counter in counters:
        seed = hash_counter_kernel(seed, counter)
    return seed


def generate_seed(generator: torch.Generator | None = None) -> int:
    """Return a seed from torch's generator, so that `torch.manual_seed` governs all sampling."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(MAX_HASH, (), generator=generator, device=device))


def generate_random_bits(
    seed: Seed, count: int, device: torch.device, first_counter: int = 0
) -> Tensor:
    """Return `[count]` independent integers in `[0, 2**63)`."""
    out = torch.empty(count, dtype=torch.long, device=device)
    get_backend(out).fill_random_bits(out, seed, first_counter)
    return out


def subsample_nodes(nodes: Tensor, count: int, seed: int = 0) -> Tensor:
    """Return a uniform sample of up to `count` of `nodes`, in their order."""
    if len(nodes) <= count:
        return nodes
    bits = generate_random_bits(seed, len(nodes), nodes.device)
    return nodes[bits.topk(count).indices.sort().values]
