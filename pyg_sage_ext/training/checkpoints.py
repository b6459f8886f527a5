"""A run's checkpoints: written atomically, and resumed only by the run that wrote them."""

import io
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from pyg_sage_ext.io.atomic import open_atomic_file
from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.module import SAGEModule
from pyg_sage_ext.training.presets.base import TrainingConfig

_VERSION_1_NAMES = ("smooth", "plain", "walks")
_RUN_NAMES = ("residual", "contrastive", "link", "pinsage", "paper", *_VERSION_1_NAMES)
# The steps that a format version 1 run would have taken, by aggregator.
_VERSION_1_STEPS = {"mean": 600, "gcn": 600, "lstm": 130}
# The `Trainer` arguments that change what a step computes.
_STEP_OPTIONS = ("precision", "accumulate_grad_batches", "limit_train_batches")
_CLIP_OPTIONS = ("gradient_clip_val", "gradient_clip_algorithm")


def find_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints that `fit` wrote in `directory`. Other files are the user's."""
    return [path for name in _RUN_NAMES if (path := directory / f"{name}.ckpt").exists()]


def read_version_1_configs(paths: list[Path], task_name: str) -> list[TrainingConfig]:
    """Return the settings with which the format version 1 runs among `paths` were started."""
    configs = []
    for path in paths:
        if path.stem not in _VERSION_1_NAMES or (path.stem == "walks") != (
            task_name == "unsupervised"
        ):
            continue
        stored = _read_checkpoint(path)["callbacks"][RunFingerprint.state_key]
        model, names = json.loads(stored["settings"]), ("batch_size", "num_neighbors", "replace")
        *values, steps = stored["batches"]
        data = dict(zip(names, values, strict=True)) | {
            "steps_per_epoch": steps,
            "layer_sampling": False,
        }
        data |= {"walk_length": 2} if path.stem == "walks" else {}
        max_epochs = max(_VERSION_1_STEPS.get(model.get("aggregator"), 250) // steps, 20)
        configs.append(TrainingConfig(path.stem, model, data, max_epochs, max(60 // steps, 5)))
    return configs


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"The checkpoint {path} is damaged: delete it to restart") from error


class AtomicCheckpoints(TorchCheckpointIO):
    """Writes atomically. Lightning moves from `TMPDIR`, which may be another file system."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        with open_atomic_file(path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())


class ResumeCheckpoint(ModelCheckpoint):
    """Writes `directory/name.ckpt` after each epoch. It is a class apart from the user's own."""

    def __init__(self, directory: Path, name: str) -> None:
        super().__init__(
            directory, name, enable_version_counter=False, save_on_train_epoch_end=True
        )


class DeleteStaleCheckpoints(Callback):
    """Deletes an earlier run's checkpoints, but only once this run is known to start."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self.paths and trainer.is_global_zero:
            self.paths.pop().unlink(missing_ok=True)


class RunFingerprint(Callback):
    """Marks checkpoints with their run's settings, and with the fingerprint of its data."""

    state_key = "Identity"  # Stored in checkpoints, as are the names in the fingerprint.

    def __init__(
        self,
        seed: int,
        model: SAGEModule,
        data: GraphDataModule,
        data_fingerprint: dict[str, Any],
        trainer_options: dict[str, Any],
    ) -> None:
        batches = [data.batch_size, data.num_neighbors, data.sampling.replace, data.steps_per_epoch]
        self.fingerprint = data_fingerprint | {
            "seed": seed,
            "settings": json.dumps(model.settings, sort_keys=True),
            "batches": batches,
            "encoder": repr(model.encoder) if model.external else None,
            **{name: repr(trainer_options.get(name)) for name in _STEP_OPTIONS + _CLIP_OPTIONS},
        }

    def state_dict(self) -> dict[str, Any]:
        return self.fingerprint

    def load_checkpoint(self, path: Path) -> dict[str, Any]:
        """Return the checkpoint at `path`, or raise if another run wrote it."""
        saved = _read_checkpoint(path)
        stored = saved["callbacks"][self.state_key]  # Format version 1 has fewer entries.
        if changed := [k for k, value in self.fingerprint.items() if stored.get(k, value) != value]:
            raise ValueError(f"Cannot resume from {path}: its run differs in {', '.join(changed)}")
        return saved
