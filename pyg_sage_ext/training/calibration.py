"""Fitting the fixed parts of a model before training: the scaler and the shortcuts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.graph.validation import validate_features
from pyg_sage_ext.nn.encoder import GraphSAGE
from pyg_sage_ext.nn.history_shortcut import HistoryShortcut
from pyg_sage_ext.nn.scaler import FeatureScaler
from pyg_sage_ext.nn.skip import TRAINED_WEIGHT
from pyg_sage_ext.nn.typed_encoder import TypedGraphSAGE
from pyg_sage_ext.ops.features import Features, is_sparse, to_dense
from pyg_sage_ext.ops.linear import apply_linear
from pyg_sage_ext.ops.mean import average_neighbors
from pyg_sage_ext.ops.memory import iter_tiles
from pyg_sage_ext.ops.normalize import l2_normalize
from pyg_sage_ext.ops.random import subsample_nodes
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.training.data import GraphDataModule

# Maps a weight `[out_channels, in_channels]` to the seeds' outputs `[num_seeds, out_channels]`.
Projector = Callable[[Tensor], Tensor]

# The inverse strength of the L2 penalty, for rows of unit length. Validation scores on Cora and
# CiteSeer are equal between 1 and 10.
_LOGISTIC_C = 3.0

# Degrees rise as a graph grows. Standardised beside id embeddings, they mislead on new nodes.
_DEGREE_SCALE = 0.03


_ROOT_WEIGHTS = (0.05, 0.1, 0.2, 0.3)
_HETEROPHILOUS_WEIGHT = 0.9
# The SVD of this many links takes a few seconds.
_MAX_SVD_LINKS = 3_000_000
# Dense features are averaged once, and not in each iteration of a fit, if the first layer's targets
# times the channels are at most this.
_MAX_SMOOTHED_SIZE = 1 << 27


def calibrate_encoder(encoder: GraphSAGE, data: GraphDataModule) -> None:
    """Fit the scaler of `encoder` on the training nodes, and its shortcuts on a sample of them."""
    if encoder.scaler is not None and encoder.ids is not None and data.graph.is_structural:
        encoder.scaler.scale.fill_(_DEGREE_SCALE)
    elif encoder.scaler is not None:
        encoder.scaler.fit(data.train_graph.x[data.visible.nonzero()[:, 0]])
    if encoder.ids is not None:
        encoder.ids.fit(data.train_graph, data.list_trained_nodes())
    if encoder.smooth is None or encoder.own is None:
        return
    batch = data.sample_calibration_batch(8192).to(encoder.own.weight.device)
    x, project_smoothed = build_projector(encoder, batch)
    x_seeds, smooth = x[: batch.batch_size], encoder.smooth.linear
    feature_weights = _compute_feature_weights(x_seeds, encoder.own.weight)
    if encoder.mixer is not None and encoder.scaler is not None:
        feature_weights = feature_weights * _compute_relative_scales(encoder.scaler)
    weight, bias = fit_pca(
        functools.partial(apply_linear, x_seeds), encoder.own.weight, feature_weights
    )
    encoder.own.load_state_dict({"weight": weight, "bias": bias})
    if encoder.mixer is None:
        weight, bias = fit_pca(project_smoothed, smooth.weight, feature_weights)
        smooth.load_state_dict({"weight": weight, "bias": bias})
        return
    # Directions are taken from zero in the columns that are often zero, and else from the mean.
    origin = torch.zeros_like(feature_weights) if encoder.scaler is None else encoder.scaler.offset
    is_zero = to_dense(x_seeds[:512]) == origin
    origin = origin * (is_zero.float().mean(0) > 0.25)

    def project_directions(weight: Tensor) -> Tensor:
        out = project_smoothed(weight) - weight @ origin
        return out / (out.detach().norm(dim=1, keepdim=True) + 1e-12)

    weight, _ = fit_pca(project_directions, smooth.weight, feature_weights, center=False)
    smooth.load_state_dict({"weight": weight, "bias": -weight @ origin})
    encoder.mixer.center.copy_(project_directions(weight).mean(0))
    root_weight = _choose_root_weight(encoder, data)
    encoder.mixer.weights.copy_(torch.tensor([TRAINED_WEIGHT, 1, root_weight]))


def calibrate_typed_encoder(encoder: TypedGraphSAGE, data: GraphDataModule) -> None:
    """Fit each node type's scaler, id embeddings and shortcut on the nodes that training reads."""
    for index, (node_type, layer) in enumerate(encoder.input_layers.items()):
        nodes = data.list_trained_nodes(node_type)
        if layer.scaler is not None and len(nodes):
            layer.scaler.fit(data.train_graph.x_dict[node_type][nodes])
        if layer.ids is not None:
            layer.ids.fit(data.train_graph, nodes, node_type)
        if encoder.smooth is not None:
            linear: Any = encoder.smooth.linears[index]
            x = data.train_graph.x_dict[node_type][subsample_nodes(nodes, 8192)]
            x = layer.scale_features(x.to(linear.weight.device))
            weight, bias = linear.weight * 0, linear.bias * 0
            if len(nodes):
                feature_weights = _compute_feature_weights(x, linear.weight)
                weight, bias = fit_pca(
                    functools.partial(apply_linear, x), linear.weight, feature_weights
                )
            linear.load_state_dict({"weight": weight, "bias": bias})


def calibrate_history_shortcut(
    shortcut: HistoryShortcut, encoder: TypedGraphSAGE, data: Any
) -> None:
    """Fit `shortcut` on the training links of a sample of users, and on a sample of their items."""
    graph, item_type = data.train_graph, shortcut.item_type
    layer, device = encoder.input_layers[item_type], shortcut.factors.device
    user_count = max(len(data.seeds) * _MAX_SVD_LINKS // len(data.links.col), 1)
    links = data.links.select_targets(subsample_nodes(data.seeds, user_count)).to(device)
    rows = layer.find_id_rows(graph.get_node_keys(links.col.long(), item_type).to(device))
    rows = torch.full_like(links.col, -1) if rows is None else rows
    links = links.with_sources(rows, len(shortcut.factors)).filter_edges(rows >= 0)
    x = graph.x_dict[item_type][subsample_nodes(data.list_trained_nodes(item_type), 8192)]
    shortcut.fit(links, layer.scale_features(x.to(device)))


def _choose_root_weight(encoder: Any, data: GraphDataModule) -> float:
    """Return the weight of a node's own features beside the smoothed ones, without any label.

    It is the largest that costs no recall of held-out edges. Where neighbours' features are
    uncorrelated, averaging removes the information in a node's own, so they
    get up to `_HETEROPHILOUS_WEIGHT`.
    """
    edges = getattr(data, "val_edges", None)
    if edges is None or edges.size(1) == 0:
        return _ROOT_WEIGHTS[0]
    candidates = torch.cat([edges.flatten(), subsample_nodes(data.seeds, 4096)])
    nodes, index = candidates.unique(return_inverse=True)
    batch = data.sample_batch(nodes).to(encoder.own.weight.device)
    x, project_smoothed = build_projector(encoder, batch)
    linear = encoder.smooth.linear
    smooth = encoder.mixer.normalize_smooth(project_smoothed(linear.weight) + linear.bias).float()
    own = l2_normalize(encoder.own(x[: len(nodes)])).float()
    anchors, positives = index[: edges.numel()].view(2, -1).to(own.device)
    smooth_scores, own_scores = smooth[anchors] @ smooth.t(), own[anchors] @ own.t()

    def compute_recall(weight: float) -> float:
        scores = smooth_scores.add(own_scores, alpha=weight**2)
        ranks = (scores >= scores.gather(1, positives[:, None])).sum(1)
        return float((ranks <= 30).float().mean())

    baseline = compute_recall(0)
    weight = max(
        w for w in _ROOT_WEIGHTS if w == _ROOT_WEIGHTS[0] or compute_recall(w) >= 0.99 * baseline
    )
    correlation = float(own_scores.gather(1, positives[:, None]).mean())
    return max(weight, _HETEROPHILOUS_WEIGHT * min(1 - correlation / 0.04, 1))


def calibrate_scaler(scaler: FeatureScaler, data: Data) -> None:
    """Fit `scaler` on the nodes of `data` that are in neither `val_mask` nor `test_mask`."""
    x = validate_features(data.x, scaler.scale.dtype)
    is_visible = torch.ones(x.shape[0], dtype=torch.bool, device=x.device)
    for mask in data.get("val_mask"), data.get("test_mask"):
        if isinstance(mask, Tensor) and mask.shape == is_visible.shape:
            is_visible &= ~mask.bool()
    scaler.fit(x[is_visible.nonzero()[:, 0]] if is_visible.any() else x)


def build_projector(encoder: GraphSAGE, batch: MiniBatch) -> tuple[Features, Projector]:
    """Return the inputs of `batch`, and their `PropagatedLinear` as a function of its weight."""
    edges = [block.edges[None].add_self_loops() for block in batch.blocks[-encoder.num_layers :]]
    x = encoder.scale_features(batch.x_dict[None][: edges[0].num_src])
    smooth_rows = functools.partial(functools.reduce, average_neighbors, edges)
    if is_sparse(x) or edges[0].num_dst * x.shape[1] > _MAX_SMOOTHED_SIZE:
        return x, lambda weight: smooth_rows(apply_linear(x, weight))
    return x, functools.partial(apply_linear, smooth_rows(x))


def _compute_relative_scales(scaler: FeatureScaler) -> Tensor:
    """Return factors that undo the scaling if the columns seem to share a unit, and else ones.

    In an embedding or an SVD, the columns of larger variance are the more informative.
    """
    scales = 1 / scaler.scale.float().where(scaler.scale > 0, torch.nan)
    scales = (scales / scales.nanmedian()).nan_to_num(1)
    shares_unit = len(scales) >= 32 and scales.max() < 8
    return (scales if shares_unit else torch.ones_like(scales)).to(scaler.scale.dtype)


def _compute_feature_weights(x: Features, like: Tensor) -> Tensor:
    """Return the PCA weights `(mean(x**2) + 0.002) ** -0.25`, which favour sparse features."""
    squares = sum(to_dense(x[tile]).square().sum(0) for tile in iter_tiles(x.shape[0], like))
    return (torch.as_tensor(squares) / x.shape[0] + 0.002) ** -0.25


@torch.enable_grad()
def fit_pca(
    project: Projector, like: Tensor, feature_weights: Tensor, center: bool = True
) -> tuple[Tensor, Tensor]:
    """Return a weight shaped as `like`, and a bias, onto the leading principal components.

    With `center`, the outputs have a total variance of one. The components are mixed by a random
    rotation, or a later standardisation would amplify the weakest.
    """
    width, channels = like.shape
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(min(width, channels), channels, generator=generator).to(like)
    # Subspace iteration: the variance's gradient is the covariance times `basis`.
    for _ in range(4):
        out = project(basis.requires_grad_() * feature_weights)
        (product,) = torch.autograd.grad(out, basis, out - out.mean(0) * center)
        basis = torch.linalg.qr(product.t()).Q.t().contiguous()
    weight = torch.linalg.qr(torch.randn(width, len(basis), generator=generator)).Q.to(like) @ basis
    weight = weight * feature_weights
    out = project(weight)
    scale = _compute_inverse_std(out) if center else 1
    return weight * scale, -out.mean(0) * scale


@torch.enable_grad()
def fit_logistic_regression(
    project: Projector, like: Tensor, loss: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the weight, shaped as `like`, and the bias that minimise `loss` with an L2 penalty."""
    generator = torch.Generator().manual_seed(0)
    out = project(torch.randn(64, like.size(1), generator=generator).to(like) / 8)
    scale, count = _compute_inverse_std(out), len(out)
    weight = torch.zeros_like(like, requires_grad=True)
    bias = like.new_zeros(len(like), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        penalty = weight.square().sum() / (2 * _LOGISTIC_C)
        total = count * loss(project(weight * scale) + bias) + penalty
        total.backward()
        return total

    optimizer.step(compute_objective)
    return weight.detach() * scale, bias.detach()


def _compute_inverse_std(out: Tensor) -> Tensor:
    std = out.var(0, correction=0).sum().sqrt()
    return torch.where(std > 1e-6, 1 / std, 0)
