"""`fit`: training with defaults that need no tuning."""

import functools
import inspect
import logging
import operator
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import lightning
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.arguments import check_choice
from pyg_sage_ext.graph.graph import Graph, TypedGraph
from pyg_sage_ext.graph.links import choose_edge_type
from pyg_sage_ext.graph.typed import get_label_store
from pyg_sage_ext.io.atomic import PathLike, lock_path, to_path
from pyg_sage_ext.nn.encoder import GraphSAGE
from pyg_sage_ext.signals import SIGTERM_EXIT_CODE, SigtermInterrupt, handle_sigterm, is_main_thread
from pyg_sage_ext.training.accelerator import is_first_process
from pyg_sage_ext.training.checkpoints import (
    DeleteStaleCheckpoints,
    find_checkpoints,
    read_version_1_configs,
)
from pyg_sage_ext.training.data import GraphDataModule
from pyg_sage_ext.training.module import SAGEModule
from pyg_sage_ext.training.presets.base import Task
from pyg_sage_ext.training.presets.link import LinkTask, PinSAGETask
from pyg_sage_ext.training.presets.node import NodeTask
from pyg_sage_ext.training.presets.walk import WalkTask
from pyg_sage_ext.training.run import TrainingRun, as_list
from pyg_sage_ext.training.tasks.link import LinkSAGE

# `fit` seeds torch's global generator, so calls from several threads are serialised.
_FIT_LOCK = threading.RLock()


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `fit`. `model` is the best so far, or `None` if no epoch has ended."""

    def __init__(self, model: SAGEModule | None) -> None:
        super().__init__()
        self.model = model


class Terminated(SystemExit):
    """SIGTERM during `fit`. It exits with 143, and `model` is as in `Interrupted`."""

    def __init__(self, model: SAGEModule | None) -> None:
        super().__init__(SIGTERM_EXIT_CODE)
        self.model = model


def fit(
    data: Data | HeteroData | Graph | TypedGraph,
    supervised: bool | None = None,
    aggregator: str = "mean",
    seed: int = 0,
    *,
    preset: Literal["default", "paper"] = "default",
    checkpoints: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Any:
    """Train inductively, and return the model of the best epoch on validation.

    Args:
        data: A `Data` or `Graph`, or a typed one with any labels on one node type. Without
            validation labels, some training labels are held out.
        supervised: By default, whether `data` has labels. Unsupervised training reads none.
        aggregator: "mean", "pool", "lstm" or "gcn".
        seed: On a CPU, the same seed gives the same weights. torch's generator is left as it was.
        preset: "paper" gives the published settings.
        checkpoints: A directory for a checkpoint at each epoch's end, and for the logs.
        resume: Continue from those checkpoints, to the weights of an uninterrupted run.
        overwrite: Replace an earlier run's checkpoints instead.
        progress: Show a progress bar.
        **options: Arguments of the module, the encoder, the data module or Lightning's
            `Trainer`, each of which replaces its default.
    """
    check_choice("preset", preset, ("default", "paper"))
    if supervised is None:
        supervised = get_label_store(data)[1].get("y") is not None
    task = NodeTask() if supervised else WalkTask()
    return _fit_task(
        task, data, aggregator, seed, preset, options, checkpoints, resume, overwrite, progress
    )


def fit_links(
    data: Data | HeteroData | Graph | TypedGraph,
    edge_type: tuple[str, str, str] | None = None,
    aggregator: str = "mean",
    seed: int = 0,
    preset: Literal["default", "pinsage"] = "default",
    *,
    checkpoints: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> LinkSAGE:
    """Train a `LinkSAGE` on a `LinkDataModule`, and return that of the best epoch on validation.

    Args:
        data: A graph, with or without reverse edge types. An edge attribute `time` is used.
        edge_type: The links to predict. It may be omitted where the graph has only one kind.
        preset: "pinsage" gives PinSAGE's neighbourhoods, pooling and loss, for users and items.

    The other arguments are those of `fit`.
    """
    check_choice("preset", preset, ("default", "pinsage"))
    options["edge_type"] = choose_edge_type(data, edge_type)
    return _fit_task(
        PinSAGETask() if preset == "pinsage" else LinkTask(),
        data,
        aggregator,
        seed,
        preset,
        options,
        checkpoints,
        resume,
        overwrite,
        progress,
    )


def _fit_task(
    task: Task,
    data: Any,
    aggregator: str,
    seed: int,
    preset: str,
    options: dict[str, Any],
    checkpoints: PathLike | None,
    resume: bool,
    overwrite: bool,
    progress: bool,
) -> Any:
    if resume and checkpoints is None:
        raise ValueError("`resume=True` needs `checkpoints`")
    if resume and overwrite:
        raise ValueError("Pass `resume=True` or `overwrite=True`, not both")
    seed = operator.index(seed)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"`seed` must fit in 64 bits, got {seed}")
    directory = None if checkpoints is None else to_path(checkpoints)
    module = task.module_class
    user_options = dict(options)
    trainer_options = _pop_arguments(options, lightning.Trainer)
    data_options = _pop_arguments(
        options, *(c for c in task.datamodule_class.__mro__ if issubclass(c, GraphDataModule))
    )
    if unknown := set(options) - set(_pop_arguments(dict(options), module, GraphSAGE)):
        raise ValueError(f"`{min(unknown)}` is not an option of {module.task_name} training")

    with ExitStack() as stack:
        existing_paths = _lock_directory(directory, resume or overwrite, stack) if directory else []
        stack.enter_context(_preserve_global_state())
        data, task_options = task.prepare_data(data, seed)
        datamodule = task.datamodule_class(data, **task.get_data_options(preset) | data_options)
        if not (graph := datamodule.graph).is_typed:
            task_options["in_channels"] = graph.x.shape[1]
            task_options |= {} if graph.csr.attr is None else {"edge_dim": graph.csr.attr.size(1)}
        options = task_options | options
        config = task.get_config(
            preset, datamodule, user_options | options | {"aggregator": aggregator}
        )
        if "encoder" in options:
            config = replace(config, model=_pop_arguments(dict(config.model), module))
        else:
            options["aggregator"] = aggregator
        # A version 1 run has up to two candidates. Each is finished, and the best is returned.
        is_default = resume and preset == "default"
        configs = read_version_1_configs(existing_paths * is_default, module.task_name) or [config]
        if resume and {path.stem for path in existing_paths} - {config.name for config in configs}:
            raise ValueError(f"Cannot resume from {directory}: its run had another task or preset")
        if overwrite:
            callbacks = as_list(trainer_options.get("callbacks"))
            trainer_options["callbacks"] = [DeleteStaleCheckpoints(existing_paths), *callbacks]
        run = TrainingRun(datamodule, seed, trainer_options, directory, resume, progress)
        with _attach_best_model(run):
            for config in configs:
                for name in config.data.keys() - data_options.keys():
                    setattr(datamodule, name, config.data[name])
                run.train_model(config, functools.partial(module, **config.model | options))
        return run.best


def _lock_directory(directory: Path, may_exist: bool, stack: ExitStack) -> list[Path]:
    """Lock `directory` until `stack` closes, and return an earlier run's checkpoints in it."""
    if not is_first_process():
        return find_checkpoints(directory)
    stack.enter_context(lock_path(directory / "checkpoints"))
    paths = find_checkpoints(directory)
    if paths and not may_exist:
        raise FileExistsError(
            f"{directory} already contains checkpoints; pass `resume=True` or `overwrite=True`"
        )
    return paths


@contextmanager
def _attach_best_model(run: TrainingRun) -> Iterator[None]:
    """Turn Ctrl-C and SIGTERM into exceptions that carry the best model so far."""
    try:
        with handle_sigterm():
            yield
    except (KeyboardInterrupt, SystemExit) as error:
        # Lightning answers a `KeyboardInterrupt` with `sys.exit`.
        cause = error.__context__ if type(error) is SystemExit else error
        if isinstance(cause, (SigtermInterrupt, SIGTERMException)):
            raise Terminated(run.best) from None
        if isinstance(cause, KeyboardInterrupt):
            raise Interrupted(run.best) from None
        raise


def _pop_arguments(options: dict[str, Any], *classes: type) -> dict[str, Any]:
    """Remove and return the options that are arguments of any of `classes`."""
    names = [name for cls in classes for name in inspect.signature(cls).parameters]
    return {name: options.pop(name) for name in names if name in options}


@contextmanager
def _preserve_global_state() -> Iterator[None]:
    """Suppress Lightning's warnings, and on exit restore what it or seeding has changed."""
    with ExitStack() as stack:
        stack.enter_context(_FIT_LOCK)
        # Reading a GPU's generator would initialise CUDA.
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        stack.enter_context(torch.random.fork_rng(devices, device_type="cuda"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="lightning")
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        handler = signal.getsignal(signal.SIGINT)
        if is_main_thread() and handler is not None:
            stack.callback(signal.signal, signal.SIGINT, handler)
        yield
