"""One training run: its `Trainer`, its callbacks, and resuming it."""

import copy
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pyg_sage_ext.signals import is_main_thread, raise_sigterm_interrupt
from pyg_sage_ext.training.accelerator import choose_accelerator
from pyg_sage_ext.training.callbacks import (
    BestWeightsCallback,
    Progress,
    RaiseOnSigterm,
    SeedEachEpoch,
)
from pyg_sage_ext.training.checkpoints import AtomicCheckpoints, ResumeCheckpoint, RunFingerprint
from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.module import SELECTION_SCORE, SAGEModule
from pyg_sage_ext.training.presets.base import TrainingConfig


@dataclass
class TrainingRun:
    """Trains under `fit`'s callbacks. `best` is the model with the best validation score so far."""

    data: GraphDataModule
    seed: int
    trainer_options: dict[str, Any]
    directory: Path | None
    resume: bool
    progress: bool
    best: SAGEModule | None = None
    _score: float = -math.inf

    def train_model(self, config: TrainingConfig, build_model: Callable[[], Any]) -> None:
        torch.default_generator.manual_seed(self.seed)
        model = build_model()
        model.check_data(self.data)
        user_callbacks = as_list(self.trainer_options.get("callbacks"))
        best_weights = BestWeightsCallback(config.decay)
        callbacks = [SeedEachEpoch(self.seed), best_weights, *user_callbacks]
        if not _find_instances(callbacks, EarlyStopping):
            stopping: Any = {"mode": "max", "strict": False, "check_on_train_epoch_end": False}
            epochs = config.early_stopping_epochs
            callbacks.append(EarlyStopping(SELECTION_SCORE, config.min_delta, epochs, **stopping))
        if self.progress:
            callbacks.append(Progress(config.name, model.selection_metrics[0]))
        if is_main_thread() and signal.getsignal(signal.SIGTERM) is raise_sigterm_interrupt:
            callbacks.append(RaiseOnSigterm())

        resume_path, has_stopped = None, False
        if self.directory is not None:
            path = self.directory / f"{config.name}.ckpt"
            run = self.seed, model, self.data, self.data.compute_fingerprint(), self.trainer_options
            fingerprint = RunFingerprint(*run)
            callbacks += [fingerprint, ResumeCheckpoint(self.directory, config.name)]
            if self.resume and path.exists():
                resume_path, states = path, fingerprint.load_checkpoint(path)["callbacks"]
                best_weights.load_state_dict(states[best_weights.state_key])
                has_stopped = any(
                    _resume_early_stopping(callback, states, best_weights, model)
                    for callback in _find_instances(callbacks, EarlyStopping)
                )

        trainer = self._build_trainer(config, callbacks)
        try:
            if has_stopped:
                for callback in user_callbacks:
                    if callback.state_key in states:
                        callback.load_state_dict(states[callback.state_key])
                best_weights.restore_best(model)
            else:
                trainer.fit(model, self.data, ckpt_path=resume_path)
        except (KeyboardInterrupt, SystemExit):
            best_weights.restore_best(model)
            if model.history:
                self._keep_if_best(model)
            raise
        self._keep_if_best(model)

    def _keep_if_best(self, model: SAGEModule) -> None:
        score = model.compute_selection_score(model.get_best_metrics())
        if self.best is None or score > self._score:
            model.trainer = None
            self.best, self._score = model.eval(), score

    def _build_trainer(self, config: TrainingConfig, callbacks: list[Any]) -> lightning.Trainer:
        options: dict[str, Any] = {
            "max_epochs": config.max_epochs,
            "logger": False if self.directory is None else CSVLogger(self.directory, "logs"),
            "log_every_n_steps": 5,
            "enable_checkpointing": bool(_find_instances(callbacks, ModelCheckpoint)),
            "enable_progress_bar": bool(_find_instances(callbacks, ProgressBar)),
            "enable_model_summary": bool(_find_instances(callbacks, ModelSummary)),
            "num_sanity_val_steps": 0,
            "devices": 1,
        }
        options |= self.trainer_options | {"callbacks": callbacks}
        strategy = options.get("strategy")
        if isinstance(strategy, Strategy):  # A strategy can serve only one `Trainer`.
            options["strategy"] = copy.deepcopy(strategy)
        if "accelerator" not in options and getattr(strategy, "accelerator", None) is None:
            options["accelerator"] = choose_accelerator(options["devices"])
        options["plugins"] = plugins = as_list(options.get("plugins"))
        if self.directory is not None and not _find_instances(plugins, CheckpointIO):
            plugins.append(AtomicCheckpoints())
        try:
            return lightning.Trainer(**options)
        except MisconfigurationException as error:
            raise ValueError(str(error)) from error


def as_list(value: Any) -> list[Any]:
    """Return a new list for a `Trainer` argument that takes none, one or several values."""
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _find_instances(values: list[Any], cls: type) -> list[Any]:
    return [value for value in values if isinstance(value, cls)]


def _resume_early_stopping(
    callback: EarlyStopping, states: dict[str, Any], best: BestWeightsCallback, model: SAGEModule
) -> bool:
    """Restore `callback` from a checkpoint's callback `states`. Return whether it had stopped."""
    if callback.state_key in states:
        callback.load_state_dict(states[callback.state_key])
    elif callback.monitor == SELECTION_SCORE:  # Format version 1 has the history alone.
        callback.best_score = torch.tensor(model.compute_selection_score(best.history[best.epoch]))
        callback.wait_count = len(best.history) - 1 - best.epoch
    return callback.stopped_epoch > 0 or callback.wait_count >= max(callback.patience, 1)
