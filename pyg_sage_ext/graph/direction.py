"""Detection of edges that point the wrong way for their use."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.formulas import hash_counter
from pyg_sage_ext.ops.csr import CSR

_REMEDY = (
    "Messages pass only from source to target (`edge_index[0]` to `edge_index[1]`), and edges are "
    "used as given. If they are undirected, list both directions, e.g. with "
    "`torch_geometric.utils.to_undirected` or `transforms.ToUndirected`."
)


class EdgeDirectionWarning(UserWarning):
    """Edges seem to be listed in one direction where both are needed."""


def is_symmetric(csr: CSR) -> bool:
    """Whether each edge has its reverse, by a checksum in which the two cancel."""
    return get_backend(csr.ptr).compute_asymmetry(csr.ptr, csr.col) == 0


def is_symmetric_coo(source: Tensor, target: Tensor) -> bool:
    """`is_symmetric` for int64 `source` and `target` of shape `[num_edges]`."""
    return bool(hash_counter(source, target).sum() == hash_counter(target, source).sum())


def warn_asymmetric_edges(name: str) -> None:
    cause = f"Training had edges in both directions, but {name} has edges in one direction only"
    warnings.warn(f"{cause}. {_REMEDY}", EdgeDirectionWarning, stacklevel=3)


def warn_if_seeds_lack_inputs(
    seeds: Tensor, incoming: Sequence[CSR], outgoing: Sequence[CSR]
) -> None:
    """Warn if nearly no edge points to `seeds`, although edges start from most of them.

    `incoming` and `outgoing` are the edge types whose targets and sources have the seeds' type.
    """
    seeds = seeds[:: len(seeds) // 10_000 + 1]
    has_inputs = torch.zeros(len(seeds), dtype=torch.bool)
    for csr in incoming:
        index = seeds.to(csr.ptr.device)
        has_inputs |= (csr.ptr[index + 1] > csr.ptr[index]).cpu()
    if len(seeds) == 0 or has_inputs.sum() > 0.1 * len(seeds):
        return
    has_outputs = torch.zeros_like(has_inputs)
    for csr in outgoing:
        has_outputs |= (csr.col.bincount(minlength=csr.num_src).cpu() > 0)[seeds.cpu()]
    if (has_outputs & ~has_inputs).sum() > 0.5 * len(seeds):
        cause = f"No edge points to {(~has_inputs).float().mean():.0%} of the seed nodes, so they "
        cause += "have no neighbours to sample. Their edges point in the other direction"
        warnings.warn(f"{cause}. {_REMEDY}", EdgeDirectionWarning, stacklevel=3)
