"""PyG's two neighbour loaders, on our sampler."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import torch
import torch_geometric.loader as pyg
from torch import Tensor
from torch_geometric.data import TensorAttr

from pyg_sage_ext.backends.formulas import hash_counter
from pyg_sage_ext.graph.direction import warn_if_seeds_lack_inputs
from pyg_sage_ext.graph.indexed import NodeType, get_end_types
from pyg_sage_ext.graph.selection import to_node_index, to_node_tensor
from pyg_sage_ext.ops.csr import check_index
from pyg_sage_ext.ops.random import derive_seed, generate_seed
from pyg_sage_ext.sampling.adjacency import unpack_adjacency
from pyg_sage_ext.sampling.sampler import NeighborSampler, Output

_SAMPLER_OPTIONS = inspect.signature(NeighborSampler).parameters

# Set while a loader's own iterator calls `collate_fn`.
_EPOCH_SEED: ContextVar[int | None] = ContextVar("epoch_seed", default=None)


def get_current_rank() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else 0


class _SeededLoaderMixin:
    """Seeds each batch from its epoch, rank and input indices, whichever worker samples it."""

    # PyG's loader, which follows in the method resolution order, provides these.
    num_workers: int
    generator: torch.Generator | None
    input_data: Any
    _iterator: Any
    filter_per_worker: bool
    dataset: Any
    filter_fn: Callable[[Output], Any]
    collate_fn: Callable[..., Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Record the arguments as Lightning does, which rebuilds a loader for `predict` and DDP."""
        self = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1 : 1 + len(args)]
        recorded = {"args": args, "kwargs": kwargs, "arg_names": names, "default_kwargs": {}}
        vars(self).update({f"__pl_saved_{name}": value for name, value in recorded.items()})
        vars(self)["__dataset"] = None
        return self

    def _init_with_sampler(self, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call PyG's constructor with our sampler, unless the caller passed `neighbor_sampler`."""
        call = inspect.signature(init).bind(*args, **kwargs)
        arguments = call.arguments
        data, transform = unpack_adjacency(arguments["data"], arguments.get("transform"))
        arguments.update(data=data, transform=transform)
        if (sampler := arguments.get("neighbor_sampler")) is None:
            options = {k: v for k, v in arguments.items() if k in _SAMPLER_OPTIONS}
            arguments["neighbor_sampler"] = sampler = NeighborSampler(**options)
        if arguments.get("input_nodes") is not None:
            arguments["input_nodes"] = _read_input_nodes(data, sampler, arguments["input_nodes"])
        init(*call.args, **call.kwargs)
        # In shared memory, so that persistent workers see each new epoch's seed.
        self._epoch_seed = torch.zeros((), dtype=torch.long)
        if self.num_workers > 0:
            self._epoch_seed.share_memory_()

    def __iter__(self) -> Any:
        self._epoch_seed.fill_(derive_seed(generate_seed(self.generator), get_current_rank()))
        if self._iterator is not None:  # Persistent workers skip a random draw that new ones make.
            torch.empty((), dtype=torch.long).random_(generator=self.generator)
        return super().__iter__()  # type: ignore[misc]

    def _get_iterator(self) -> Any:
        """The iterator's `collate_fn` uses the epoch's seed. Any other call draws a fresh one."""
        collate_fn = self.collate_fn
        self.collate_fn = functools.partial(_collate_with_seed, collate_fn, self._epoch_seed)
        try:
            return super()._get_iterator()  # type: ignore[misc]
        finally:
            self.collate_fn = collate_fn

    def _sample_batch(self, sampler: Any, sample: Callable[..., Output], index: Any) -> Any:
        index = to_node_index(index, len(self.dataset), "`index`")
        options = {}
        if isinstance(sampler, NeighborSampler):
            seed = _EPOCH_SEED.get()
            if seed is None:
                # A worker has its own seed in the global generator, but a copy of `generator`.
                generator = None if torch.utils.data.get_worker_info() else self.generator
                seed = derive_seed(generate_seed(generator), get_current_rank())
            index_hash = int(hash_counter(index, torch.arange(len(index))).sum())
            options["seed"] = derive_seed(seed, index_hash)
        out = sample(self.input_data[index], **options)
        return self.filter_fn(out) if self.filter_per_worker else out


def _collate_with_seed(collate_fn: Callable[[Any], Any], seed: Tensor, index: Any) -> Any:
    token = _EPOCH_SEED.set(int(seed))
    try:
        return collate_fn(index)
    finally:
        _EPOCH_SEED.reset(token)


def _read_input_nodes(data: Any, sampler: Any, input_nodes: Any) -> Any:
    """Return `input_nodes` with its mask or indices as a tensor. PyG reads others as indices."""
    if isinstance(input_nodes, str):
        return input_nodes
    is_pair = isinstance(input_nodes, (tuple, list)) and len(input_nodes) == 2
    is_typed = is_pair and isinstance(input_nodes[0], str)
    node_type, nodes = input_nodes if is_typed else (None, input_nodes)
    if nodes is None or isinstance(nodes, TensorAttr):
        return input_nodes
    if isinstance(sampler, NeighborSampler):
        count = sampler.graph.node_counts[node_type]
    elif isinstance(data, tuple):
        return input_nodes
    else:
        count = (data[node_type] if is_typed else data).num_nodes
    nodes = to_node_tensor(nodes, count, "the input nodes")
    return (node_type, nodes) if is_typed else nodes


def _check_seed_direction(sampler: Any, node_type: NodeType, seeds: Tensor) -> None:
    if not isinstance(sampler, NeighborSampler):
        return
    edges = [(get_end_types(name), r.csr) for name, r in sampler.graph.relations.items()]
    check_index(seeds, sampler.graph.node_counts[node_type], "the input nodes")
    incoming = [csr for (_, dst_type), csr in edges if dst_type == node_type]
    outgoing = [csr for (src_type, _), csr in edges if src_type == node_type]
    warn_if_seeds_lack_inputs(seeds, incoming, outgoing)


class NeighborLoader(_SeededLoaderMixin, pyg.NeighborLoader):
    """`torch_geometric.loader.NeighborLoader`, with the same arguments and batches.

    It needs neither pyg-lib nor torch-sparse, and a seed gives the same batches for any number
    of workers. `num_neighbors` starts at the nearest hop, so the paper's setting is `[10, 25]`.
    """

    def __init__(self, data: Any, num_neighbors: Any, *args: Any, **kwargs: Any) -> None:
        self._init_with_sampler(super().__init__, data, num_neighbors, *args, **kwargs)
        _check_seed_direction(self.node_sampler, self.input_data.input_type, self.input_data.node)

    def collate_fn(self, index: Tensor | list[int]) -> Any:
        return self._sample_batch(self.node_sampler, self.node_sampler.sample_from_nodes, index)


class LinkNeighborLoader(_SeededLoaderMixin, pyg.LinkNeighborLoader):
    """`torch_geometric.loader.LinkNeighborLoader`, as `NeighborLoader` is PyG's.

    With `exclude_seed_edges`, no edge of a batch joins the two ends of one of its input edges, in
    the input's edge type or in one that runs the other way.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        *args: Any,
        exclude_seed_edges: bool = False,
        **kwargs: Any,
    ) -> None:
        self._init_with_sampler(super().__init__, data, num_neighbors, *args, **kwargs)
        self.exclude_seed_edges = exclude_seed_edges
        if exclude_seed_edges and not isinstance(self.link_sampler, NeighborSampler):
            raise ValueError(
                "`exclude_seed_edges` needs our `NeighborSampler` as `neighbor_sampler`"
            )
        source_type = get_end_types(self.input_data.input_type)[0]
        _check_seed_direction(self.link_sampler, source_type, self.input_data.row)

    def collate_fn(self, index: Tensor | list[int]) -> Any:
        sampler = self.link_sampler
        sample = functools.partial(sampler.sample_from_edges, neg_sampling=self.neg_sampling)
        if self.exclude_seed_edges:
            sample = functools.partial(sample, exclude_seed_edges=True)
        return self._sample_batch(sampler, sample, index)
