"""The Lightning module for node classification."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data

from pyg_sage_ext.graph.labels import (
    check_label_variety,
    find_label_values,
    is_labelled,
    read_labels,
)
from pyg_sage_ext.inference.model import AnyGraph
from pyg_sage_ext.nn.head import ClassificationHead, mix_logits
from pyg_sage_ext.nn.layer import FeatureDict
from pyg_sage_ext.nn.skip import PropagatedLinear
from pyg_sage_ext.nn.typed_skip import MetapathLinear
from pyg_sage_ext.ops.scatter import expand_trailing_dims
from pyg_sage_ext.sampling.batch import MiniBatch, count_seeds
from pyg_sage_ext.training.calibration import build_projector, fit_logistic_regression
from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.metrics import (
    DEFAULT_THRESHOLD,
    PredictionBuffer,
    choose_threshold,
    compute_classification_scores,
    decide_labels,
)
from pyg_sage_ext.training.module import SAGEModule
from pyg_sage_ext.training.tasks.node_data import NodeDataModule

# The values of `shortcut_share="auto"`. Ties go to the first.
_SHORTCUT_SHARES = (0.75, 0.5, 0.9, 0.0)
# Id embeddings make a typed encoder overconfident, so that a smaller share of it counts as much.
_TYPED_SHORTCUT_SHARES = (0.97, *_SHORTCUT_SHARES)


class SupervisedSAGE(SAGEModule):
    """An encoder and a linear classifier, trained by cross-entropy.

    It logs `train_loss`, and `val_` and `test_` `micro_f1`, `macro_f1` and `roc_auc`. A negative
    or NaN label is unknown, and is left out of the loss and the scores.

    Args:
        in_channels: The number of features, or for a typed graph, that of each node type. The
            encoder's arguments are then those of `TypedGraphSAGE`.
        num_classes: The number of classes, or of labels.
        multilabel: Each node has a 0/1 row in `y` instead of a class index.
        lr, weight_decay: AdamW's.
        class_weight: A factor on each class's loss (multi-label: on its positives), or
            "balanced" for the inverse of its frequency among the training nodes.
        logit_scale: A factor on the classifier, without which unit-length embeddings need
            hundreds of steps to give large logits. It is not applied to a user's encoder.
        shortcut_share: The share of the logits that comes from a linear classifier on the
            smoothed features, fitted before training. With "auto", each validation chooses it.
        warmup_steps: Raise the learning rate linearly over this many steps, and give AdamW the
            shorter memory, beta2 = 0.95, that a high rate needs.
        encoder: A PyG model to use instead of `GraphSAGE`.
        **encoder_arguments: `GraphSAGE`'s, with `scaling="auto"`.

    Attributes:
        threshold: The probability above which the second of two classes, or any of several
            labels, is predicted. Validation chooses it during training.
    """

    task_name = "supervised"
    tuned_attributes = "threshold", "shortcut_share"
    class_weight: Tensor

    def __init__(
        self,
        in_channels: int | dict[str, int],
        num_classes: int,
        multilabel: bool = False,
        lr: float = 3e-3,
        *,
        weight_decay: float = 0.0,
        class_weight: Sequence[float] | Tensor | Literal["balanced"] | None = None,
        logit_scale: float = 8.0,
        shortcut_share: float | Literal["auto"] = 0.0,
        warmup_steps: int = 0,
        encoder: Module | None = None,
        **encoder_arguments: Any,
    ) -> None:
        if num_classes < 2:
            raise ValueError(f"`num_classes` must be at least 2, got {num_classes}")
        weights = torch.ones(num_classes)
        if class_weight is not None and str(class_weight) != "balanced":
            weights = torch.as_tensor([] if isinstance(class_weight, str) else class_weight).float()
            if weights.shape != (num_classes,) or not (weights >= 0).all():
                raise ValueError(f"`class_weight` must be 'balanced' or {num_classes} values >= 0")
            class_weight = weights.tolist()
        settings = {
            "in_channels": dict(in_channels) if isinstance(in_channels, dict) else int(in_channels),
            "num_classes": int(num_classes),
            "multilabel": bool(multilabel),
            "lr": float(lr),
            "weight_decay": weight_decay,
            "class_weight": class_weight,
            "logit_scale": logit_scale,
            "shortcut_share": shortcut_share,
        }
        settings |= {"warmup_steps": warmup_steps} if warmup_steps else {}
        super().__init__(settings, encoder, **encoder_arguments)
        self.num_classes, self.multilabel = num_classes, multilabel
        self.threshold = DEFAULT_THRESHOLD
        # ROC AUC still moves where F1 is flat. With two classes, micro-F1 would favour a constant.
        f1_name = "val_macro_f1" if num_classes == 2 and not multilabel else "val_micro_f1"
        self.selection_metrics = f1_name, "val_roc_auc"
        self.predictions = PredictionBuffer()
        self._seen_labels: Tensor | None = None
        self.register_buffer("class_weight", weights)
        # A residual encoder has dropout in its last layer.
        rate = (
            0.0
            if self.settings.get("residual") or self.is_typed
            else self.settings.get("dropout", 0.0)
        )
        self.dropout = torch.nn.Dropout(rate)
        scale = logit_scale if getattr(self.backbone, "normalize", False) else 1.0
        share = _SHORTCUT_SHARES[1] if shortcut_share == "auto" else float(shortcut_share)
        self.head = ClassificationHead(self.out_channels, num_classes, scale, share)
        self.shortcut: Any = None
        if shortcut_share:
            self._require_native_encoder("shortcut_share")
            if isinstance(in_channels, dict):
                self.shortcut = MetapathLinear(self.encoder, num_classes)
            else:
                self.shortcut = PropagatedLinear(in_channels, num_classes, self.encoder.num_layers)

    @property
    def class_names(self) -> list[str]:
        """A name for each column of `predict`."""
        names = self.schema and self.schema.class_names
        return names or [str(index) for index in range(self.num_classes)]

    @property
    def shortcut_share(self) -> float:
        """The share of the logits that the shortcut has now."""
        return self.head.share

    @shortcut_share.setter
    def shortcut_share(self, share: float) -> None:
        self.head.share = share

    @property
    def skips(self) -> dict[str, Module]:
        return super().skips | ({} if self.shortcut is None else {"logits": self.shortcut})

    def predict(self, data: AnyGraph, nodes: Any = None) -> Tensor:
        """Return probabilities `[len(nodes), num_classes]`, computed as `embed` computes."""
        return self._run_inference(data, nodes, self.compute_probabilities)

    def predict_labels(self, data: AnyGraph, nodes: Any = None) -> Tensor:
        """Return class indices `[len(nodes)]`, or with `multilabel`, a 0/1 row for each node."""
        return decide_labels(self.predict(data, nodes), self.multilabel, self.threshold)

    def decode_labels(self, probabilities: Any) -> list[str]:
        """Return the name of each row's predicted class, or the names of its labels, joined."""
        names = np.array(self.class_names, object)
        labels = decide_labels(torch.as_tensor(probabilities), self.multilabel, self.threshold)
        if not self.multilabel:
            return names[labels.numpy()].tolist()
        separator = (self.schema and self.schema.options["label_separator"]) or ";"
        return [separator.join(names[row]) for row in labels.numpy() > 0]

    def compute_probabilities(self, outputs: FeatureDict) -> Tensor:
        return self._to_probabilities(
            self.head(self.compute_embeddings(outputs), outputs.get("logits"))
        )

    def _to_probabilities(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits.sigmoid() if self.multilabel else logits.softmax(1)

    def get_metadata(self) -> dict[str, Any]:
        return super().get_metadata() | {
            name: getattr(self, name) for name in self.tuned_attributes
        }

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        super().set_metadata(metadata)
        self.threshold = metadata.get("threshold", DEFAULT_THRESHOLD)
        self.shortcut_share = metadata.get("shortcut_share", self.shortcut_share)

    def check_data(self, data: GraphDataModule) -> None:
        super().check_data(data)
        if not isinstance(data, NodeDataModule):
            raise TypeError("SupervisedSAGE trains on a NodeDataModule")
        if (count := len(self.class_names)) != self.num_classes:
            raise ValueError(f"The graph has {count} classes, but `num_classes={self.num_classes}`")
        y = self._check_label_shape(data.y[data.seeds])
        if (largest := int(y.max())) >= self.num_classes:
            raise ValueError(f"Found the label {largest}, but `num_classes` is {self.num_classes}")
        check_label_variety(self._find_labels(y))

    def on_train_start(self) -> None:
        # Our data module's labels are checked in advance, and other loaders' after one epoch.
        trainer: Any = self.trainer
        is_checked = isinstance(trainer.datamodule, NodeDataModule)
        is_partial = trainer.fast_dev_run or trainer.limit_train_batches != 1.0
        self._seen_labels = None if is_checked or is_partial else self._find_labels(torch.empty(0))
        super().on_train_start()

    def compute_loss(self, batch: Data | MiniBatch) -> Tensor:
        logits, y = self.head(self.dropout(self(batch))), self._get_labels(batch, "train")
        if self._seen_labels is not None:
            self._seen_labels |= self._find_labels(y)
        return self._compute_cross_entropy(logits, y)

    def on_train_epoch_end(self) -> None:
        seen, self._seen_labels = self._seen_labels, None
        if seen is not None and self.trainer.is_last_batch:
            check_label_variety(self.trainer.strategy.reduce(seen.float(), reduce_op="sum") > 0)

    def predict_step(self, batch: Data | MiniBatch, batch_idx: int = 0) -> Tensor:
        if isinstance(batch, MiniBatch) and batch.graph is not None:
            return self.predict(batch.graph, batch.n_id)
        return self.compute_probabilities(self.run_batch(batch, self.skips))

    def validation_step(self, batch: Data | MiniBatch, batch_idx: int = 0) -> None:
        self._record_predictions(batch, "val")

    def test_step(self, batch: Data | MiniBatch, batch_idx: int = 0) -> None:
        self._record_predictions(batch, "test")

    def on_validation_epoch_end(self) -> None:
        self._score_predictions("val")

    def on_test_epoch_end(self) -> None:
        self._score_predictions("test")

    def _record_predictions(self, batch: Data | MiniBatch, stage: str) -> None:
        """Store probabilities `[num_seeds, num_shares, num_classes]`, for each share to compare."""
        if len(shares := self._list_shares()) == 1:
            probabilities = self.predict_step(batch)[:, None]
        else:
            outputs = self.run_batch(batch, self.skips)
            logits = self.head(self.compute_embeddings(outputs))
            mixed = (mix_logits(logits, outputs["logits"], share) for share in shares)
            probabilities = torch.stack([*map(self._to_probabilities, mixed)], 1)
        probabilities = probabilities.float().to(self.device)
        y = self._get_labels(batch, stage)
        if probabilities.isnan().any():
            raise FloatingPointError("A prediction is NaN: a feature or a weight is not finite")
        self.predictions.update(probabilities[is_labelled(y)], y[is_labelled(y)])

    def _score_predictions(self, stage: str) -> None:
        if not self.predictions.update_called:
            return
        probabilities, y = self.predictions.compute()
        self.predictions.reset()
        if len(y) == 0:
            return
        candidates = []
        for share, values in zip(self._list_shares(), probabilities.unbind(1), strict=True):
            threshold = choose_threshold(values, y) if self._is_tuning else self.threshold
            scores = compute_classification_scores(values, y, threshold)
            scores = {f"{stage}_{name}": value for name, value in scores.items()}
            chosen = {"threshold": threshold, "shortcut_share": share}
            candidates.append(scores | chosen if self._is_tuning else scores)
        scores = max(candidates, key=self.compute_selection_score)
        for name in self.tuned_attributes if self._is_tuning else ():
            setattr(self, name, scores[name])
        self._log_scores(scores)

    @property
    def _is_tuning(self) -> bool:
        return self.trainer.state.fn == "fit" and not self.trainer.sanity_checking

    def _list_shares(self) -> Sequence[float]:
        is_chosen = self.settings["shortcut_share"] == "auto" and self._is_tuning
        shares = _TYPED_SHORTCUT_SHARES if self.is_typed else _SHORTCUT_SHARES
        return shares if is_chosen else [self.shortcut_share]

    def _get_labels(self, batch: Any, stage: str) -> Tensor:
        """Return the seeds' labels. A batch without seeds, like a whole graph, uses its masks."""
        if isinstance(batch, MiniBatch) and batch.y is not None:
            return self._check_label_shape(batch.y)
        count = count_seeds(batch)
        y = self._check_label_shape(read_labels(Data(y=batch.y[:count]), count))
        if "batch_size" in batch or f"{stage}_mask" not in batch:
            return y
        return y.masked_fill(expand_trailing_dims(~batch[f"{stage}_mask"][:count], y), -1)

    def _check_label_shape(self, y: Tensor) -> Tensor:
        if y.shape[1:] != ((self.num_classes,) if self.multilabel else ()):
            raise ValueError(
                f"Labels of shape {list(y.shape)} do not fit `num_classes={self.num_classes}` "
                f"with `multilabel={self.multilabel}`"
            )
        return y.long()

    def _find_labels(self, y: Tensor) -> Tensor:
        num_values = 2 if self.multilabel else self.num_classes
        return find_label_values(y.to(self.class_weight.device), num_values)

    def _compute_cross_entropy(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the mean cross-entropy over the known labels."""
        y, weight = y.clamp(min=-1), self.class_weight
        logits, is_known = logits.to(weight.dtype), y >= 0
        if self.multilabel:
            targets, mask = y.to(logits.dtype), is_known.to(logits.dtype)
            total = F.binary_cross_entropy_with_logits(
                logits, targets, mask, reduction="sum", pos_weight=weight
            )
        else:
            total = F.cross_entropy(logits, y, weight, ignore_index=-1, reduction="sum")
        return total / is_known.sum().clamp(min=1)

    def _apply_head(
        self, z: Tensor, x: Tensor, edge_index: Any, edge_weight: Tensor | None
    ) -> Tensor:
        if self.shortcut is None:
            return self.head(z)
        inputs = self.encoder.scale_features(x)
        return self.head(z, self.shortcut.propagate_features(inputs, edge_index, edge_weight))

    def _fit_fixed_parameters(self, data: Any) -> None:
        super()._fit_fixed_parameters(data)
        if self.settings["class_weight"] == "balanced":
            y = data.y[data.seeds].long()
            if self.multilabel:
                positives, others = (y == 1).sum(0), (y == 0).sum(0)
            else:
                positives = y.bincount(minlength=self.num_classes)
                others = len(y) / self.num_classes
            self.class_weight.copy_(others / positives.clamp(min=1))
        if self.shortcut is not None:
            batch = data.sample_calibration_batch(20_000).to(self.class_weight.device)
            term_count, y = self.num_classes if self.multilabel else 1, batch.y.long()
            if self.is_typed:
                project, scale = self.shortcut.build_projector(self.encoder, batch)
            else:
                project, scale = build_projector(self.encoder, batch)[1], 1
            weight, bias = fit_logistic_regression(
                project,
                self.shortcut.linear.weight,
                lambda logits: term_count * self._compute_cross_entropy(logits, y),
            )
            self.shortcut.linear.load_state_dict({"weight": weight * scale, "bias": bias})
