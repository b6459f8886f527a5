"""The Lightning module for unsupervised embeddings, by a contrastive loss on pairs of nodes."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data
from torchmetrics import MaxMetric, MeanMetric

from pyg_sage_ext.arguments import check_choice, check_positive
from pyg_sage_ext.nn.layer import FeatureDict, select_outputs
from pyg_sage_ext.nn.loss import compute_reciprocal_ranks, compute_softmax_loss, compute_walk_loss
from pyg_sage_ext.ops.normalize import l2_normalize
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.training.module import SAGEModule

# Unit vectors with a lower total variance than this all point the same way.
_COLLAPSE_VARIANCE = 0.01


class CollapseWarning(UserWarning):
    """The encoder gives all nodes nearly the same embedding."""


class UnsupervisedSAGE(SAGEModule):
    """Raises the similarity of nodes that share a short walk, and lowers that of random ones.

    It logs `train_loss`, `val_mrr`, which is the mean reciprocal rank of held-out edges among 100
    negatives, and `val_mrr_untrained`, which is the same before the first step. With the softmax
    loss it stops on `val_encoder_mrr`, the same for the trained channels alone, as fixed shortcuts
    would mask their overfitting.

    Args:
        in_channels: The number of features, or for a typed graph, that of each node type.
        lr, weight_decay: AdamW's.
        temperature: Divides the dot products. The paper's is 1, which bounds the logits at 1.
        negative_weight: The weight of the negatives' mean. `None` sums them as the paper does,
            which outweighs the one positive.
        loss: "sigmoid" is the paper's. "softmax" ranks each positive among those of all pairs in
            the batch: half of the channels at `temperature`, and half at `fine_temperature`.
        encoder: A PyG model to use instead of `GraphSAGE`.
        **encoder_arguments: `GraphSAGE`'s, with `scaling="auto"`.
    """

    task_name = "unsupervised"
    untrained_mrr: Tensor

    def __init__(
        self,
        in_channels: int | dict[str, int],
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        temperature: float = 0.3,
        negative_weight: float | None = 1.0,
        loss: Literal["sigmoid", "softmax"] = "sigmoid",
        fine_temperature: float = 0.1,
        encoder: Module | None = None,
        **encoder_arguments: Any,
    ) -> None:
        check_positive(temperature=temperature, fine_temperature=fine_temperature)
        check_choice("loss", loss, ("sigmoid", "softmax"))
        settings: dict[str, Any] = {
            "in_channels": dict(in_channels) if isinstance(in_channels, dict) else int(in_channels),
            "lr": float(lr),
            "weight_decay": weight_decay,
            "temperature": temperature,
            "negative_weight": negative_weight,
        }
        if loss == "softmax":
            settings |= {"loss": loss, "fine_temperature": fine_temperature}
        if isinstance(in_channels, dict):
            encoder_arguments["other_types"] = sorted(in_channels)
        super().__init__(settings, encoder, **encoder_arguments)
        self.selection_metrics = ("val_encoder_mrr" if loss == "softmax" else "val_mrr",)
        self.encoder_mrr = MeanMetric()
        self.mrr, self.max_variance = MeanMetric(), MaxMetric(nan_strategy="ignore")
        self.register_buffer("untrained_mrr", torch.tensor(0.0))

    def compute_loss(self, batch: Data | MiniBatch) -> Tensor:
        outputs, types = self._encode_seeds(batch, skips={})  # No loss changes the shortcuts.
        z = outputs[None]
        if "loss" in self.settings:
            anchors, *candidates = _get_pairs(batch)
            temperatures = [self.settings[name] for name in ("temperature", "fine_temperature")]
            return compute_softmax_loss(z, anchors, torch.cat(candidates), temperatures, types)
        anchor, positive, negatives = _gather_pairs(z, batch)
        options = {name: self.settings[name] for name in ("temperature", "negative_weight")}
        return compute_walk_loss(anchor, positive, negatives, **options)

    def validation_step(self, batch: Data | MiniBatch, batch_idx: int = 0) -> None:
        outputs, types = self._encode_seeds(batch, self.skips)
        _, positives, negatives = _get_pairs(batch)
        is_excluded = None if types is None else types[positives, None] != types[negatives]
        z = self.compute_embeddings(outputs).float()
        self.mrr.update(compute_reciprocal_ranks(*_gather_pairs(z, batch), is_excluded))
        trained = l2_normalize(outputs[None].float())
        self.encoder_mrr.update(
            compute_reciprocal_ranks(*_gather_pairs(trained, batch), is_excluded)
        )
        self.max_variance.update(trained.var(0, correction=0).sum())

    def predict_step(self, batch: Data | MiniBatch, batch_idx: int = 0) -> Tensor:
        if isinstance(batch, MiniBatch) and batch.graph is not None:
            return self.embed(batch.graph, batch.n_id)
        return self(batch)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.untrained_mrr == 0 and self.trainer.enable_validation:
            self.trainer.fit_loop.epoch_loop.val_loop.setup_data()
            with torch.no_grad(), self.enter_eval_mode():
                for batch in self.trainer.val_dataloaders or ():
                    self.validation_step(batch.to(self.device))
            if self.mrr.update_called:
                self.untrained_mrr.copy_(self._pop_metrics()[0])

    def on_validation_epoch_end(self) -> None:
        if not self.mrr.update_called:
            return
        mrr, encoder_mrr, variance = self._pop_metrics()
        scores = {"val_mrr": float(mrr), "val_encoder_mrr": float(encoder_mrr)}
        if self.untrained_mrr > 0:
            scores["val_mrr_untrained"] = float(self.untrained_mrr)
        self._log_scores(scores)
        if variance < _COLLAPSE_VARIANCE and not self.trainer.sanity_checking:
            message = "The embeddings have collapsed to nearly one vector. Lower `lr`, and check "
            message += "that the features differ between nodes."
            warnings.warn(message, CollapseWarning, stacklevel=1)

    def _encode_seeds(
        self, batch: Data | MiniBatch, skips: Mapping[str, Module]
    ) -> tuple[FeatureDict, Tensor | None]:
        """Return `run_batch` for the seeds of all types, as `pairs` index them, and their types."""
        outputs = self.run_batch(batch, skips)
        if not self.is_typed:
            return outputs, None
        parts = [select_outputs(outputs, name) for name in sorted(self.encoder.in_channels)]
        outputs = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        types = [
            torch.full((len(part[None]),), index, device=self.device)
            for index, part in enumerate(parts)
        ]
        return outputs | {None: l2_normalize(outputs[None])}, torch.cat(types)

    def _pop_metrics(self) -> list[Tensor]:
        """Return the two mean reciprocal ranks and the largest variance, and reset them."""
        metrics = self.mrr, self.encoder_mrr, self.max_variance
        values = [metric.compute() for metric in metrics]
        for metric in metrics:
            metric.reset()
        return values


def _gather_pairs(z: Tensor, batch: Data | MiniBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows of `z` for the anchors, the positives and the negatives of `batch`."""
    anchors, positives, negatives = (z.index_select(0, index) for index in _get_pairs(batch))
    return anchors, positives, negatives


def _get_pairs(batch: Data | MiniBatch) -> tuple[Tensor, ...]:
    if isinstance(batch, MiniBatch):
        pairs = batch.pairs
    else:
        names = "src_index", "dst_pos_index", "dst_neg_index"
        pairs = tuple(batch[name].flatten() for name in names if name in batch)
    if not pairs:
        raise TypeError("UnsupervisedSAGE trains on a WalkDataModule, or on triplet link batches")
    return pairs
