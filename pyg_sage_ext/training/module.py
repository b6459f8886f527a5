"""The base of the Lightning modules: the encoder, and the hooks that all tasks share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import lightning
import numpy as np
import torch
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.inference.model import AnyGraph, find_edge_data
from pyg_sage_ext.io.atomic import PathLike
from pyg_sage_ext.io.live import PersistentLiveGraph
from pyg_sage_ext.io.storage.model import MODEL_FORMAT, write_model
from pyg_sage_ext.nn.encoder import GraphSAGE
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.sampling.loaders import get_current_rank
from pyg_sage_ext.training.calibration import (
    calibrate_encoder,
    calibrate_scaler,
    calibrate_typed_encoder,
)
from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.encoder_model import EncoderModel
from pyg_sage_ext.training.encoder_settings import build_typed_encoder, drop_encoder_settings
from pyg_sage_ext.training.external_encoder import ExternalEncoder
from pyg_sage_ext.training.optimizer import build_optimizer
from pyg_sage_ext.training.replay import replay_loss

SELECTION_SCORE = "selection_score"


class SAGEModule(EncoderModel, lightning.LightningModule):
    """A `GraphSAGE` or a user's encoder, under Lightning.

    Attributes:
        history: After `fit`, what was logged in each epoch.
        best_epoch: After `fit`, the index in `history` of the weights that were kept.
    """

    task_name: ClassVar[str]
    # The mean of these validation metrics is logged as `selection_score`.
    selection_metrics: tuple[str, ...]
    # The attributes that each validation chooses and logs, and that the best epoch restores.
    tuned_attributes: tuple[str, ...] = ()
    calibrated: Tensor

    def __init__(
        self,
        settings: dict[str, Any],
        encoder: Module | None,
        *,
        scaling: Literal["auto", "standard"] | None = "auto",
        **encoder_arguments: Any,
    ) -> None:
        super().__init__()
        self.history: list[dict[str, float]] = []
        self.best_epoch, self._num_hops, self._is_in_subprocess = -1, 0, False
        self.register_buffer("calibrated", torch.tensor(False))
        self.encoder, self.external = encoder, None
        if encoder is None and isinstance(settings["in_channels"], dict):
            self.encoder = build_typed_encoder(settings["in_channels"], scaling, encoder_arguments)
        elif encoder is None:
            self.encoder = GraphSAGE(settings["in_channels"], scaling=scaling, **encoder_arguments)
        settings = settings | {"scaling": scaling} | encoder_arguments
        if encoder is not None:
            settings = drop_encoder_settings(settings)
            widths = settings["in_channels"], settings.get("edge_dim")
            with self.enter_eval_mode():
                self.external = ExternalEncoder(encoder, *widths)
        self.out_channels: int = self.backbone.out_channels
        # NumPy scalars would not load from a checkpoint, or save as JSON.
        self._settings = {
            k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()
        }
        self.save_hyperparameters(dict(self._settings))

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning records the name of each hook in an attribute, 44 times a step. `Module`'s
        # search for parameters in those values takes a tenth of a replayed step's host time.
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    @property
    def lr(self) -> float:
        """The learning rate. It is kept in `hparams`, where Lightning's `Tuner` sets it."""
        return float(self.hparams["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        self.hparams["lr"] = float(value)

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return self._settings | {"lr": self.lr}

    def attach(self, data: AnyGraph) -> PersistentLiveGraph:
        """Return a live copy of the graph, whose nodes, edges and features can be edited."""
        self._require_native_encoder("attach")
        return PersistentLiveGraph(self, self.index(data).to(next(self.parameters()).device))

    def save(self, directory: PathLike, overwrite: bool = False) -> None:
        """Write `config.json` and the weights as safetensors, atomically. `load` reads them."""
        self._require_native_encoder("save")
        if get_current_rank() == 0:
            with MODEL_FORMAT.open_writer(directory, overwrite) as manifest:
                write_model(manifest, self)

    def get_metadata(self) -> dict[str, Any]:
        """Return what training has determined apart from the `state_dict`."""
        schema = None if self.schema is None else self.schema.to_state()
        return {"schema": schema, "training_inputs": dict(self.training_inputs)}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Restore the result of `get_metadata`. Format version 1 has the schema alone."""
        schema = metadata["schema"] and Schema.from_state(*metadata["schema"])
        # An equal schema from the data module may have a split rule that a checkpoint's lacks.
        self.schema = self.schema if self.schema == schema else schema
        self.training_inputs = dict(metadata.get("training_inputs", self.training_inputs))

    def check_data(self, data: GraphDataModule) -> None:
        """Raise unless the model can train on `data`, and record its schema and inputs."""
        graph, self._num_hops = data.graph, len(data.num_neighbors)
        self.check_graph(graph)
        self._record_edge_data(graph)
        self.training_inputs["x"] = not graph.is_structural
        self.training_inputs["symmetric"] = data.is_symmetric
        self.training_inputs["float64"] = graph.x.dtype == torch.float64
        self.schema = self.schema or graph.schema
        if self._num_hops < (num_layers := getattr(self.backbone, "num_layers", 0)):
            raise ValueError(f"`num_neighbors` has {self._num_hops} hops for {num_layers} layers")
        if not self.is_typed and (channels := self.settings["in_channels"]) != graph.x.shape[1]:
            raise ValueError(f"The model takes {channels} features, but `x` has {graph.x.shape[1]}")

    def calibrate(self, data: GraphDataModule) -> None:
        """Fit the scaler and the shortcuts on the training nodes, unless that has been done."""
        self.check_data(data)
        if not self.calibrated:
            with torch.no_grad(), self.enter_eval_mode():
                self._fit_fixed_parameters(data)
            self.calibrated.fill_(True)

    def get_best_metrics(self) -> dict[str, float]:
        """Return what was logged in the epoch whose weights were kept."""
        return self.history[self.best_epoch] if self.history else {}

    def compute_selection_score(self, metrics: dict[str, float]) -> float:
        """Return the score by which epochs and models are compared, or -inf without validation."""
        values = [metrics.get(name, -torch.inf) for name in self.selection_metrics]
        return sum(values) / len(values)

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if stage == "fit" and isinstance(data, GraphDataModule):
            self.calibrate(data)

    def on_train_start(self) -> None:
        if not self.training:  # `fit` and `load` leave it in evaluation mode.
            self.train()
        if self.calibrated:
            return
        names = "shortcut_share", "shortcut_channels", "num_ids"
        options = list(filter(self.settings.get, names))
        options += ["class_weight"] * (self.settings.get("class_weight") == "balanced")
        if options:
            raise ValueError(f"`{options[0]}` is fitted to the graph, so it needs our data module")
        data = getattr(self.trainer.train_dataloader, "data", None)
        if isinstance(data, Data) and getattr(self.backbone, "scaler", None):
            calibrate_scaler(self.encoder.scaler, data)
        self.calibrated.fill_(True)  # The features must never be rescaled under trained weights.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 and isinstance(batch, Data):
            # A sparse adjacency's values may be ones that only mark the edges.
            self._record_edge_data({name: value for name, value in batch if name != "adj_t"})

    def compute_loss(self, batch: Any) -> Tensor:
        """Return the training loss of `batch`."""
        raise NotImplementedError

    def training_step(self, batch: Data | MiniBatch, batch_idx: int = 0) -> Tensor:
        is_replayed = isinstance(batch, MiniBatch) and batch.captures is not None
        loss = replay_loss(self, batch) if is_replayed else self.compute_loss(batch)
        # A check, like a progress bar, waits for a GPU, so there it is infrequent.
        interval, trainer = get_backend(loss).TUNING.loss_check_interval, self._trainer
        is_due = trainer is None or trainer.is_last_batch or (self.global_step + 1) % interval == 0
        if is_due and not loss.isfinite():
            raise FloatingPointError(
                f"The loss is {loss.item()} at step {self.global_step}: "
                "a feature is not finite, or `lr` is too high"
            )
        if not is_replayed or is_due or self._is_loss_read():
            self.log("train_loss", loss, prog_bar=interval == 1, batch_size=1)
        return loss

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        # Lightning refuses to clip the gradients of a fused optimiser under mixed precision.
        fused = self._trainer is None or not self.trainer.gradient_clip_val
        weight_decay, warmup_steps = (
            self.settings["weight_decay"],
            self.settings.get("warmup_steps"),
        )
        return build_optimizer(trained, self.lr, weight_decay, warmup_steps, fused)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.get_metadata())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.set_metadata(checkpoint)

    def teardown(self, stage: str) -> None:
        launcher = self.trainer.strategy.launcher
        self._is_in_subprocess = isinstance(launcher, _MultiProcessingLauncher)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # From a forked or spawned rank, Lightning returns only the `state_dict`.
        if self._is_in_subprocess:
            destination[f"{prefix}metadata"] = self.get_metadata(), self.history, self.best_epoch

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}metadata" in state_dict:
            metadata, self.history, self.best_epoch = state_dict.pop(f"{prefix}metadata")
            self.set_metadata(metadata)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _fit_fixed_parameters(self, data: GraphDataModule) -> None:
        if self.is_typed:
            calibrate_typed_encoder(self.encoder, data)
        elif self.external is None:
            calibrate_encoder(self.encoder, data)

    def _is_loss_read(self) -> bool:
        """Whether this step must log `train_loss`. That costs a replayed step much of its time."""
        trainer: Any = self.trainer
        step, monitors = self.global_step, [getattr(c, "monitor", None) for c in trainer.callbacks]
        is_monitored = "train_loss" in monitors
        interval = trainer.log_every_n_steps if trainer.loggers else 0
        return step == 0 or is_monitored or (interval > 0 and (step + 1) % interval == 0)

    def _log_scores(self, scores: dict[str, float]) -> None:
        if all(name in scores for name in self.selection_metrics):
            scores[SELECTION_SCORE] = self.compute_selection_score(scores)
        # They are equal on all ranks already, and a maximum does not round them.
        self.log_dict(scores, prog_bar=True, sync_dist=True, reduce_fx="max")

    def _record_edge_data(self, edges: IndexedGraph | Mapping[str, Any]) -> None:
        for name, is_given in find_edge_data(edges).items():
            self.training_inputs[name] = is_given and name in self.backbone.edge_inputs

    def _require_native_encoder(self, action: str) -> None:
        if self.external is not None:
            raise TypeError(f"`{action}` needs our encoder, but the model has `encoder=`")
