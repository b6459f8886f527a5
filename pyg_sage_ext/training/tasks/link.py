"""The Lightning module for link prediction and recommendation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from pyg_sage_ext.arguments import check_positive
from pyg_sage_ext.graph.indexed import IndexedGraph, NodeType, Relation, get_end_types
from pyg_sage_ext.graph.links import (
    add_visit_edges,
    choose_edge_type,
    index_link_graph,
    is_bipartite,
    list_history_types,
    replace_links,
)
from pyg_sage_ext.inference.links import (
    HISTORY_KEY,
    check_query,
    compute_mean_features,
    rank_targets,
    score_pairs,
)
from pyg_sage_ext.inference.model import AnyGraph, find_removed
from pyg_sage_ext.io.live import PersistentLiveGraph
from pyg_sage_ext.nn.history_shortcut import HistoryShortcut
from pyg_sage_ext.nn.layer import FeatureDict, select_outputs
from pyg_sage_ext.nn.loss import compute_link_losses
from pyg_sage_ext.ops.csr import CSR, check_edge_index
from pyg_sage_ext.ops.features import FeatureView
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.training.calibration import calibrate_history_shortcut
from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.metrics import compute_ranking_scores
from pyg_sage_ext.training.module import SAGEModule
from pyg_sage_ext.training.tasks.link_data import LinkDataModule
from pyg_sage_ext.training.tasks.pinsage_data import PinSAGEDataModule

VALIDATION_RANK = 20


class LinkSAGE(SAGEModule):
    """Scores a link by its ends' embeddings, and trains by a softmax over sampled negatives.

    A score is the cosine over `temperature`, plus a bias that is a linear map of the target's
    embedding. It logs `train_loss`, and `val_recall`, `val_ndcg` and `val_mrr` at rank 20.

    Args:
        in_channels: The number of features, or for a typed graph, that of each node type.
        lr, weight_decay, warmup_steps: As in `SupervisedSAGE`.
        edge_type: The links' type, or `None` for a graph without types.
        temperature: Divides the cosines.
        content_weight: The weight of a second loss, in which the targets have no id embedding. It
            trains the scores of items that are new.
        margin: Train by PinSAGE's max-margin loss instead of the softmax.
        history_channels: The rank of two linear scores that are added for users: by a truncated
            SVD of the links, and by a ridge regression on the items' features. 0 adds none.
        **encoder_arguments: Those of `GraphSAGE`, or for a typed graph, of `TypedGraphSAGE`.
    """

    task_name = "link"
    selection_metrics = ("val_ndcg",)

    def __init__(
        self,
        in_channels: int | dict[str, int],
        lr: float = 1e-2,
        *,
        edge_type: Sequence[str] | None = None,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        temperature: float = 0.2,
        content_weight: float = 0.0,
        margin: float | None = None,
        history_channels: int = 0,
        **encoder_arguments: Any,
    ) -> None:
        check_positive(temperature=temperature)
        settings = {
            "in_channels": in_channels,
            "lr": float(lr),
            "edge_type": None if edge_type is None else list(edge_type),
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "temperature": temperature,
            "content_weight": content_weight,
            "margin": margin,
            "history_channels": history_channels,
        }
        super().__init__(settings, None, **encoder_arguments)
        self.edge_type = None if edge_type is None else tuple(edge_type)
        self.src_type, self.dst_type = get_end_types(self.edge_type)
        self.bias = torch.nn.Linear(self.out_channels, 1, bias=False)
        torch.nn.init.zeros_(self.bias.weight)
        self.shortcut = None
        if history_channels:
            if not is_bipartite(self.edge_type):
                raise ValueError("`history_channels` needs links between two node types")
            histories = [
                t for t in list_history_types(self.edge_type, True) if t in self.encoder.edge_types
            ]
            self.shortcut = HistoryShortcut(self.encoder, histories, history_channels)

    @property
    def skips(self) -> dict[str, Module]:
        return super().skips | ({} if self.shortcut is None else {"history": self.shortcut})

    def recommend(
        self,
        data: AnyGraph,
        nodes: Any = None,
        k: int = 10,
        candidates: Any = None,
        exclude_seen: bool = True,
        *,
        history: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the scores `[len(nodes), k]` of the best targets, descending, and their rows.

        The search is exact, in bounded memory. `k` is lowered to the number of candidates, and a
        node that has seen too many of them gets the score -inf and the row -1 in its last ranks.

        Args:
            nodes: The source nodes, as `embed` takes them; by default, all.
            candidates: The targets to choose from, in the same forms; by default, all.
            exclude_seen: Leave out the targets that a node is linked to in `data`.
            history: Instead of `nodes`, the items of one user who is not in the graph, the oldest
                first. An empty one gives the ranking for a user of whom nothing is known.
        """
        check_query(self.edge_type, nodes, k, history)
        graph = self.index(data)
        graph = graph if history is None else self._replace_users(graph, history)
        graph, sources = self._read_query(graph, nodes)
        sources = torch.arange(graph.num_nodes, device=graph.device) if sources is None else sources
        target_graph, targets = self._read_query(
            replace(graph, seed_type=self.dst_type), candidates
        )
        targets = None if targets is None else targets.unique()
        assert graph.links is not None
        seen = graph.links.select_targets(sources) if exclude_seen else None
        queries = self._run_inference(graph, sources, self.compute_queries)
        keys = self._iter_chunks(target_graph, targets, self.compute_keys)
        query_rows = None if is_bipartite(self.edge_type) else sources
        return rank_targets(
            queries,
            keys,
            k,
            target_graph.num_nodes,
            targets,
            seen,
            query_rows,
            find_removed(target_graph),
        )

    def score_links(self, data: AnyGraph, edge_label_index: Tensor) -> Tensor:
        """Return the score `[num_links]` of each (source row, target row) in `edge_label_index`."""
        check_edge_index(edge_label_index, "edge_label_index")
        graph = self.index(data)

        def compute_rows(node_type: NodeType, head: Any) -> Callable[[Tensor], Tensor]:
            return lambda nodes: self._run_inference(
                replace(graph, seed_type=node_type), nodes, head
            )

        queries = compute_rows(self.src_type, self.compute_queries)
        return score_pairs(
            edge_label_index, queries, compute_rows(self.dst_type, self.compute_keys)
        )

    def read_graph(self, data: Any) -> IndexedGraph:
        edge_type, use_time = (
            choose_edge_type(data, self.edge_type),
            self.training_inputs.get("time", False),
        )
        required = getattr(self.encoder, "edge_types", None)
        graph = index_link_graph(data, edge_type, next(self.parameters()).dtype, use_time, required)
        walks = self.training_inputs.get("walks")
        return add_visit_edges(graph, self.dst_type, *walks) if walks else graph

    def attach(self, data: Any) -> PersistentLiveGraph:
        """Return a live copy of the graph, which also has `recommend` and `score_links`."""
        if self.training_inputs.get("walks"):
            raise TypeError("`attach` cannot update the random walks of `preset='pinsage'`")
        return super().attach(data)

    def compute_queries(self, outputs: FeatureDict) -> Tensor:
        # The bias is a linear map of the key, so its weight is a term of every query.
        z = self.compute_embeddings(outputs)
        z = (z + self.bias.weight.to(z.dtype)) / self.settings["temperature"]
        if self.shortcut is None or "history" not in outputs:
            return z
        return torch.cat([z, self.shortcut.compute_queries(outputs)], 1)

    def compute_keys(self, outputs: FeatureDict) -> Tensor:
        z = self.compute_embeddings(outputs)
        if self.shortcut is None or "item" not in outputs:
            return z
        return torch.cat([z, self.shortcut.compute_keys(outputs)], 1)

    def check_data(self, data: GraphDataModule) -> None:
        if not isinstance(data, LinkDataModule) or data.edge_type != self.edge_type:
            raise TypeError(
                f"LinkSAGE trains on a LinkDataModule with `edge_type={self.edge_type}`"
            )
        super().check_data(data)
        self.training_inputs["time"] = data.has_time and is_bipartite(self.edge_type)
        if isinstance(data, PinSAGEDataModule):
            self.training_inputs["walks"] = data.visit_options

    def compute_loss(self, batch: MiniBatch) -> Tensor:
        assert batch.pairs is not None
        sources, _, _, _, *previous_items = batch.pairs
        outputs = self.run_batch(batch, self.backbone.skips)
        queries = self.compute_queries(select_outputs(outputs, self.src_type)).index_select(
            0, sources
        )
        targets = select_outputs(outputs, self.dst_type)
        loss = self._compute_ranking_loss(queries, targets, batch)
        for index in previous_items:  # PinSAGE's pairs of related items.
            loss = loss + self._compute_ranking_loss(
                self.compute_queries(targets)[index], targets, batch
            )
        if weight := self.settings["content_weight"]:
            outputs = self.run_batch(batch.drop_node_keys(), self.backbone.skips)
            targets = select_outputs(outputs, self.dst_type)
            loss = loss + weight * self._compute_ranking_loss(queries, targets, batch)
        return loss

    def validation_step(self, batch: MiniBatch, batch_idx: int = 0) -> None:
        assert batch.pairs is not None
        assert batch.graph is not None
        sources, rows = batch.pairs[0].cpu().unique(return_inverse=True)
        _, indices = self.recommend(batch.graph, sources, VALIDATION_RANK)
        scores = compute_ranking_scores(indices, torch.stack([rows, batch.pairs[1].cpu()]))
        self._log_scores({f"val_{name}": value for name, value in scores.items()})

    def _compute_ranking_loss(self, queries: Tensor, targets: FeatureDict, batch: Any) -> Tensor:
        anchors, *indices = batch.pairs[1:4]
        keys = self.compute_keys(targets).index_select(0, torch.cat(indices))
        positives, negatives = keys.split([len(index) for index in indices])
        losses = compute_link_losses(
            queries, anchors, positives, negatives, batch.negative_bias, self.settings["margin"]
        )
        return (losses * batch.pair_weight).sum()

    def _fit_fixed_parameters(self, data: Any) -> None:
        super()._fit_fixed_parameters(data)
        if self.shortcut is not None:
            calibrate_history_shortcut(self.shortcut, self.encoder, data)

    def _replace_users(self, graph: IndexedGraph, history: Any) -> IndexedGraph:
        """Return `graph` with one source node, of the links `history` and mean features."""
        item_graph, items = self._read_query(replace(graph, seed_type=self.dst_type), history)
        assert items is not None
        items = items[np.sort(np.unique(items.cpu(), return_index=True)[1])]
        links = CSR(items.new_tensor([0, len(items)]), items.int(), item_graph.num_nodes)
        relations = {
            key: Relation(r.csr.take_edges(items.new_zeros(2), slice(0)))
            if key and key[2] == self.src_type
            else r
            for key, r in graph.relations.items()
        }
        users = graph.x
        x = FeatureView(
            compute_mean_features(
                lambda rows: users[rows].to_dense(), graph.num_nodes, graph.device
            )
        )
        graph = replace(
            graph,
            node_counts=graph.node_counts | {self.src_type: 1},
            node_keys=graph.node_keys | {self.src_type: items.new_tensor([HISTORY_KEY])},
            relations=relations,
            x_dict=graph.x_dict | {self.src_type: x},
        )
        return replace_links(graph, self.edge_type, links)
