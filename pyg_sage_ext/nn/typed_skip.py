"""The shortcuts of a typed encoder: fixed linear maps, averaged along edge types."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from pyg_sage_ext.nn.conv.fused import FusedMessagePassing
from pyg_sage_ext.nn.layer import FeatureDict, Route, SkipKey
from pyg_sage_ext.nn.skip import RootLinear
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import Features, to_dense
from pyg_sage_ext.ops.linear import Messages, apply_linear
from pyg_sage_ext.ops.mean import average_neighbors
from pyg_sage_ext.sampling.batch import MiniBatch

# Edge types, from the one that ends at the target outwards.
Metapath = tuple[tuple[str, str, str], ...]


class NeighborMean(FusedMessagePassing):
    """The mean of each target's sources, without parameters."""

    def forward(self, x: Any, csr: CSR, n_id: Any = None) -> Tensor:
        return average_neighbors(x[0], csr)

    def compute_messages(self, x: Features) -> Messages:
        return x

    def forward_fused(self, messages: Messages, x_dst: Any, csr: CSR, node_keys: Any) -> Tensor:
        return average_neighbors(messages, csr)


class TypedSkip(Module):
    """A shortcut, which `TypedGraphSAGE.build_stack` runs beside the layers."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = NeighborMean()

    def project_inputs(self, node_type: str, x: Features, id_rows: Tensor | None) -> FeatureDict:
        """Return the shortcut's inputs, from scaled features and rows of the id embeddings.

        A node without an id embedding has the row -1.
        """
        raise NotImplementedError

    def list_routes(self, later_layers: int) -> list[Route]:
        """Return the routes in the layer that has `later_layers` after it."""
        raise NotImplementedError


class TypedSmoothing(TypedSkip):
    """A fixed map of each type's features, to which each layer adds the neighbours' means."""

    def __init__(self, encoder: Any, out_channels: int) -> None:
        super().__init__()
        self.node_types, self.edge_types = list(encoder.in_channels), encoder.edge_types
        linears = (RootLinear(channels, out_channels) for channels in encoder.in_channels.values())
        self.linears = ModuleList(linears).requires_grad_(False)

    def project_inputs(self, node_type: str, x: Features, id_rows: Tensor | None) -> FeatureDict:
        return {SkipKey("smooth", node_type): self.linears[self.node_types.index(node_type)](x)}

    def list_routes(self, later_layers: int) -> list[Route]:
        keys = {name: SkipKey("smooth", name) for name in self.node_types}
        routes = [Route(torch.nn.Identity(), None, key, key, key) for key in keys.values()]
        return routes + [Route(self.mean, t, keys[t[0]], t[2], keys[t[2]]) for t in self.edge_types]


class MetapathLinear(TypedSkip):
    """A linear classifier on the features and one-hot ids, averaged along each short metapath.

    Metapaths that end alike share their last hops, so a layer passes only `out_channels` values
    for each. `weight` has the columns of one metapath after those of another.
    """

    def __init__(self, encoder: Any, out_channels: int) -> None:
        super().__init__()
        self.node_type = encoder.node_type
        paths: list[Metapath] = [()]
        for path in paths:  # It grows, breadth first.
            if len(path) < min(encoder.num_layers, 2):
                start = self._get_start(path)
                paths += [(*path, key) for key in encoder.edge_types if key[2] == start]
        self.columns: dict[Metapath, tuple[slice, slice]] = {}
        stop = 0
        for path in paths:
            layer = encoder.input_layers[self._get_start(path)]
            has_ids = (
                layer.ids is not None and len(path) > 0
            )  # A node's own id would leak its label.
            middle = stop + layer.lin.in_features
            end = middle + (len(layer.ids.keys) if has_ids else 0)
            self.columns[path], stop = (slice(stop, middle), slice(middle, end)), end
        self.linear = torch.nn.Linear(stop, out_channels).requires_grad_(False)

    def project_inputs(self, node_type: str, x: Features, id_rows: Tensor | None) -> FeatureDict:
        outputs = self._project_paths(self.linear.weight, node_type, x, id_rows)
        if () in outputs:
            outputs[()] = outputs[()] + self.linear.bias
        return {self._get_key(path): h for path, h in outputs.items()}

    def list_routes(self, later_layers: int) -> list[Route]:
        routes = []
        for path in self.columns:
            key = self._get_key(path)
            if len(path) <= later_layers:
                routes.append(Route(torch.nn.Identity(), None, key, key, key))
            elif len(path) == later_layers + 1:
                routes.append(
                    Route(self.mean, path[-1], key, path[-1][2], self._get_key(path[:-1]))
                )
        return routes

    def build_projector(
        self, encoder: Any, batch: MiniBatch
    ) -> tuple[Callable[..., Tensor], Tensor]:
        """Return the seeds' logits as a function of the weight, and a scale for its columns.

        The scale gives each type's features rows of unit length, as its one-hot ids have.
        """
        inputs, scale = {}, torch.ones_like(self.linear.weight[0])
        for node_type, layer in encoder.input_layers.items():
            x = layer.scale_features(batch.x_dict[node_type])
            inputs[node_type] = x, layer.find_id_rows(batch.blocks[0].node_keys[node_type])
        for path, (columns, _) in self.columns.items():
            sample = to_dense(inputs[self._get_start(path)][0][:2048])
            norm = sample.square().sum().div(max(len(sample), 1)).sqrt()
            scale[columns] = torch.where(norm > 0, 1 / norm, 0)

        def project_seeds(weight: Tensor) -> Tensor:
            outputs: dict[Metapath, Tensor] = {}
            scaled_weight = weight * scale
            for node_type, (x, id_rows) in inputs.items():
                outputs |= self._project_paths(scaled_weight, node_type, x, id_rows)
            for path in reversed(list(self.columns)[1:]):
                csr = batch.blocks[-len(path)].edges[path[-1]]
                mean = average_neighbors(outputs[path][: csr.num_src], csr)
                outputs[path[:-1]] = outputs[path[:-1]][: csr.num_dst] + mean
            return outputs[()]

        return project_seeds, scale

    def _project_paths(
        self, weight: Tensor, node_type: str, x: Features, id_rows: Tensor | None
    ) -> dict[Metapath, Tensor]:
        outputs = {}
        for path, (columns, id_columns) in self.columns.items():
            if self._get_start(path) == node_type:
                outputs[path] = apply_linear(x, weight[:, columns])
                if id_rows is not None and id_columns.stop > id_columns.start:
                    outputs[path] = outputs[path] + look_up_rows(weight[:, id_columns].t(), id_rows)
        return outputs

    def _get_start(self, path: Metapath) -> str:
        return path[-1][0] if path else self.node_type

    def _get_key(self, path: Metapath) -> SkipKey:
        return SkipKey(path or "logits", self._get_start(path))


def look_up_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]`, with zeros for the row -1."""
    if len(table) == 0:
        return table.new_zeros(len(rows), table.size(1))
    return table.index_select(0, rows.clamp(min=0)) * (rows >= 0)[:, None]
