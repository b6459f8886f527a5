"""The callbacks that `fit` adds to Lightning's loop."""

import copy
import signal
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from tqdm.auto import tqdm

from pyg_sage_ext.ops.random import derive_seed
from pyg_sage_ext.signals import raise_sigterm_interrupt


class BestWeightsCallback(WeightAveraging):
    """Validates a moving average of the weights, and ends training with the best that it saw.

    Attributes:
        history: For each epoch, its mean loss and the metrics of its best validation, if any.
        epoch: The index in `history` of `weights`. Without validation, it is the latest.
    """

    state_key = "KeepBest"  # Stored in checkpoints.

    def __init__(self, decay: float) -> None:
        super().__init__(device="cpu")
        self.decay, self.epoch = decay, -1
        self.weights: dict[str, Tensor] | None = None
        self.history: list[dict[str, float]] = []
        self._validation: dict[str, float] = {}
        self._loss_sum: Any = 0.0
        self._batch_count = 0
        # The parameter and buffer dicts of each (averaged, trained) module, for one epoch. Walking
        # the modules in every step would take a fifth of a replayed step's host time.
        self._member_dicts: list[tuple[Any, ...]] = []

    def restore_best(self, model: Any) -> None:
        """Give `model` the best weights, what their validation chose, and the history."""
        if self.weights is None:
            return
        # Training may have stopped between the best validation and the end of its epoch.
        model.history = self.history + [self._validation] * (self.epoch == len(self.history))
        model.best_epoch = self.epoch
        model.load_state_dict(self.weights)
        for name in set(model.tuned_attributes) & set(model.history[self.epoch]):
            setattr(model, name, model.history[self.epoch][name])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The average was copied before the model was moved and converted. Its count stays here.
        assert self._average_model is not None
        self._average_model.module.to(pl_module.device, next(pl_module.parameters()).dtype)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any
    ) -> None:
        if trainer.global_step > self._latest_update_step:
            self._latest_update_step = trainer.global_step
            self._update_average(pl_module)
        # Lightning has divided the loss by the number of accumulated batches.
        self._loss_sum += outputs["loss"].double() * trainer.accumulate_grad_batches
        self._batch_count += 1

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        metrics["step"] = trainer.global_step
        for name in set(pl_module.tuned_attributes) & set(metrics):
            metrics[name] = getattr(pl_module, name)  # Logging has rounded it.
        score = pl_module.compute_selection_score(metrics)
        if score > self._get_best_score(pl_module):
            self._keep_weights()
        if score > pl_module.compute_selection_score(self._validation):
            self._validation = metrics

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._get_best_score(pl_module) == -torch.inf:
            self._keep_weights()
        loss = float(self._loss_sum) / max(self._batch_count, 1)
        self.history.append(self._validation | {"train_loss": loss, "step": trainer.global_step})
        self._validation, self._loss_sum, self._batch_count = {}, 0.0, 0
        self._member_dicts = []

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.restore_best(pl_module)

    def state_dict(self) -> dict[str, Any]:
        state = {"epoch": self.epoch, "weights": self.weights, "history": self.history}
        return super().state_dict() | state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.weights, self.history = state_dict["weights"], list(state_dict["history"])
        self.epoch = state_dict["epoch"]

    @torch.no_grad()
    def _update_average(self, model: LightningModule) -> None:
        """An exponential moving average. It starts as a plain mean, to discount early steps."""
        assert self._average_model is not None
        average, count = self._average_model.module, int(self._average_model.n_averaged)
        if not self._member_dicts:
            self._member_dicts = [*zip(*map(_list_member_dicts, (average, model)), strict=True)]
        sources: dict[Tensor, Tensor] = {}  # By target, so that a shared one is updated once.
        for targets, members in self._member_dicts:
            for target, source in zip(targets.values(), members.values(), strict=True):
                if target is None:
                    continue
                if count == 0 or not target.is_floating_point():
                    target.copy_(source)
                elif source.requires_grad or type(source) is not torch.nn.Parameter:
                    sources[target] = source.to(target.dtype)
        if sources:
            weight = max(1 - self.decay, 1 / (count + 1))
            torch._foreach_lerp_([*sources], [*sources.values()], weight)
        self._average_model.n_averaged += 1

    def _get_best_score(self, model: Any) -> float:
        return model.compute_selection_score([*self.history, self._validation][self.epoch])

    def _keep_weights(self) -> None:
        assert self._average_model is not None
        if self._average_model.n_averaged > 0:
            weights = copy.deepcopy(self._average_model.module.state_dict())
            self.weights, self.epoch = weights, len(self.history)


def _list_member_dicts(model: torch.nn.Module) -> list[Any]:
    """Return the non-empty parameter and buffer dicts of all modules of `model`."""
    return [d for module in model.modules() for d in (module._parameters, module._buffers) if d]


class SeedEachEpoch(Callback):
    """The generators' state at an epoch's start follows from the seed, the epoch and the rank.

    So a resumed run samples as an uninterrupted one would, and ranks sample differently.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed = derive_seed(self.seed, trainer.current_epoch, trainer.global_rank)
        # `torch.manual_seed` would also reseed the GPUs that this run does not use.
        torch.default_generator.manual_seed(seed)
        if hasattr(device_module := torch.get_device_module(pl_module.device), "manual_seed"):
            device_module.manual_seed(seed)


class RaiseOnSigterm(Callback):
    """Replaces Lightning's SIGTERM handler, which exits with 0 and can deadlock several ranks."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, raise_sigterm_interrupt)


class Progress(Callback):
    """One bar for a whole run; Lightning's would start again every few steps."""

    def __init__(self, title: str, metric: str) -> None:
        self.title, self.metric = title, metric
        self.bar: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar = tqdm(
            desc=self.title,
            total=trainer.estimated_stepping_batches,
            initial=trainer.global_step,
            unit="step",
            disable=not trainer.is_global_zero,
            mininterval=0.5,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics
        values = {key: f"{logged[key]:.3f}" for key in ("train_loss", self.metric) if key in logged}
        self.bar.set_postfix(values, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.total = self.bar.n  # An early stop completes the bar.
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()
