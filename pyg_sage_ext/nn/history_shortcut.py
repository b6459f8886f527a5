"""The shortcut of a recommender: two linear scores of an item against a user's history."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.nn.layer import FeatureDict, Route, SkipKey
from pyg_sage_ext.nn.skip import RootLinear
from pyg_sage_ext.nn.typed_skip import TypedSkip, look_up_rows
from pyg_sage_ext.ops.csr import CSR
from pyg_sage_ext.ops.features import Features, to_dense
from pyg_sage_ext.ops.normalize import l2_normalize

# The logits that a perfect match adds: with all of a history, with its end, and by features.
# They were chosen on the validation splits of two rating sets, where the optimum is flat.
_HISTORY_WEIGHT, _RECENT_WEIGHT, _CONTENT_WEIGHT = 1.5, 2.0, 1.5
# An item without links has only its features to be ranked by.
_NEW_ITEM_GAIN = 2.0


class HistoryShortcut(TypedSkip):
    """Scores an item by its likeness to a user's history, in who links to it and in its features.

    The first is a truncated SVD of the links, and the second a ridge regression. Both are fitted
    before training, which does not read them: they would give away its targets.
    """

    def __init__(self, encoder: Any, history_types: Sequence[Any], channels: int) -> None:
        super().__init__()
        self.history_types, self.item_type = list(history_types), history_types[0][0]
        layer = encoder.input_layers[self.item_type]
        id_count = 0 if layer.ids is None else len(layer.ids.keys)
        self.factors = torch.nn.Parameter(torch.zeros(id_count, min(channels, id_count)), False)
        width = layer.lin.in_features
        self.content = RootLinear(width, min(channels, width)).requires_grad_(False)

    def fit(self, links: CSR, x: Features) -> None:
        """Fit on a sample of users' `links` to rows of `factors`, and of item features `x`."""
        if len(links.col):
            values = links.degree.float().rsqrt()[links.get_targets()]
            shape = links.num_dst, links.num_src
            matrix = torch.sparse_coo_tensor(
                links.get_pairs(), values, shape, check_invariants=False
            )
            variances, basis = _find_components(matrix, self.factors.size(1))
            # A ridge penalty: beyond the strongest few, components count by their variance.
            factors = basis * (variances / (variances + 6 * variances[:21][-1] + 1e-12)).sqrt()
            factors /= factors.square().sum(1)[links.col].mean().sqrt()
            self.factors[:, : factors.size(1)] = factors
        rows = to_dense(x).float()
        variances, basis = _find_components(rows - rows.mean(0), self.content.out_features)
        weight = basis * (variances + variances.mean() + 1e-12).rsqrt()
        std = (rows @ weight).var(0, correction=0).sum().sqrt()
        weight = weight * torch.where(variances[0] > 1e-6, 1 / std, 0)
        self.content.weight.zero_()[: weight.size(1)] = weight.t()
        self.content.bias.zero_()[: weight.size(1)] = -rows.mean(0) @ weight

    def project_inputs(self, node_type: str, x: Features, id_rows: Tensor | None) -> FeatureDict:
        if node_type != self.item_type:
            return {}
        content = self.content(x)
        id_rows = torch.full_like(content[:, 0], -1).long() if id_rows is None else id_rows
        columns = look_up_rows(self.factors, id_rows), content, (id_rows < 0)[:, None]
        return {SkipKey("item", node_type): torch.cat(columns, 1)}

    def list_routes(self, later_layers: int) -> list[Route]:
        key = SkipKey("item", self.item_type)
        routes = [Route(torch.nn.Identity(), None, key, key, key)]
        for name, edge_type in zip(("history", "recent"), self.history_types, strict=False):
            if later_layers == 0:
                routes.append(
                    Route(self.mean, edge_type, key, edge_type[2], SkipKey(name, edge_type[2]))
                )
        return routes

    def compute_queries(self, outputs: FeatureDict) -> Tensor:
        factors, content, _ = self._split_columns(outputs["history"])
        query = _HISTORY_WEIGHT * l2_normalize(factors)
        if "recent" in outputs:
            query += _RECENT_WEIGHT * l2_normalize(self._split_columns(outputs["recent"])[0])
        return torch.cat([query, _CONTENT_WEIGHT * l2_normalize(content)], 1)

    def compute_keys(self, outputs: FeatureDict) -> Tensor:
        factors, content, is_new = self._split_columns(outputs["item"])
        return torch.cat([factors, content * (1 + (_NEW_ITEM_GAIN - 1) * is_new)], 1)

    def _split_columns(self, h: Tensor) -> Sequence[Tensor]:
        return h.split([self.factors.size(1), self.content.out_features, 1], 1)


def _find_components(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return up to `count` leading squared singular values, and their right singular vectors."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, values, basis = torch.svd_lowrank(matrix.cpu(), min(count + 16, *matrix.shape), 3)
    return values[:count].square().to(matrix.device), basis[:, :count].to(matrix.device)
