"""This package, through the calls that users make."""

import functools
import logging
import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

import pyg_sage_ext as sage
from benchmarks.speed import loaders
from benchmarks.speed.common import NEGATIVES, time_layer
from benchmarks.speed.meter import Meter, time_calls
from benchmarks.speed.workloads import SHAPES, Job, load_graph
from pyg_sage_ext.backends import load_backend, use_backend
from pyg_sage_ext.backends.rows import RowSelection


def run_job(job: Job, variant: str, seconds: float) -> dict[str, float]:
    """The `variant` "independent" uses no layer-neighbour sampling."""
    if variant == "products":
        return _time_products(job, seconds)
    return _time_job(job, False if variant == "independent" else None, seconds)


def _time_products(job: Job, seconds: float) -> dict[str, float]:
    """The dense matrix products of one step alone, by the same kernels on contiguous operands."""
    backend, calls = load_backend("cpu"), []
    kernels = {name: getattr(backend, name) for name in ("multiply_rows", "accumulate_linear_grad")}

    def record_call(name: str, out: Tensor, x: RowSelection, other: Tensor, *options: Any) -> None:
        row_count = len(x.matrix if x.index is None else x.index)
        calls.append(
            (name, [out.shape, (row_count, x.matrix.size(1)), other.shape], options[1:] or options)
        )
        kernels[name](out, x, other, *options)

    vars(backend).update({name: functools.partial(record_call, name) for name in kernels})
    with use_backend("cpu", min_tiled_linear_work=0):
        _time_job(job, None, 0)
    buffers = [torch.randn(max(math.prod(call[1][i]) for call in calls)) for i in range(3)]

    def replay_calls() -> None:
        for name, shapes, options in calls:
            out, x, other = (
                b[: math.prod(s)].view(s) for b, s in zip(buffers, shapes, strict=True)
            )
            kernels[name](
                out, RowSelection(x), other, *[None] * (name == "multiply_rows"), *options
            )

    return time_calls(replay_calls, seconds)


def _time_job(job: Job, layer_sampling: bool | None, seconds: float) -> dict[str, float]:
    shape, (x, edge_index, y) = SHAPES[job.shape], load_graph(job.shape, job.device)
    data, fanout = Data(x, edge_index, y=y), list(shape.fanout)
    if job.kind == "layer":
        layer = {
            "mean": "MeanSAGEConv",
            "pool": "PoolSAGEConv",
            "lstm": "LSTMSAGEConv",
            "gcn": "GCNSAGEConv",
        }
        conv = getattr(sage, layer[job.aggregator])(shape.features, shape.width).to(job.device)
        # Numba's runtime loads with the first kernel: that is library code, not the job's memory.
        conv(x[:600].clone().requires_grad_(), edge_index[:, :2000] % 600).sum().backward()
        return time_layer(conv, lambda x: conv(x, edge_index), x, seconds)
    if job.kind in loaders.KINDS:
        return loaders.time_loader(sage, job, seconds)

    # The peers fix the pooling and LSTM widths at the input's.
    encoder = {
        "hidden_channels": shape.width,
        "num_layers": len(fanout),
        "aggregator": job.aggregator,
        "aggr_channels": None,
    }
    if job.kind == "embed":
        model = sage.UnsupervisedSAGE(shape.features, **encoder).to(job.device)
        model.embed(Data(x[:5000], edge_index[:, :20_000] % 5000))
        return time_calls(lambda: model.embed(data), seconds)
    if job.kind == "step":
        model = sage.SupervisedSAGE(shape.features, shape.classes, **encoder)
        kind = sage.NodeDataModule
        options = {}
    else:
        model, kind = sage.UnsupervisedSAGE(shape.features, **encoder), sage.WalkDataModule
        options = {"num_negatives": NEGATIVES, "num_val_edges": 0}
    return time_trainer(
        model,
        kind(
            data,
            fanout,
            shape.batch,
            num_workers=job.workers,
            layer_sampling=layer_sampling,
            **options,
        ),
        job,
        seconds,
    )


def time_trainer(model: Any, datamodule: Any, job: Job, seconds: float) -> dict[str, float]:
    import lightning

    class TimingCallback(lightning.Callback):
        def on_train_start(self, *_: Any) -> None:
            self.meter = Meter(seconds)

        def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
            trainer.should_stop = not seconds or self.meter.record_iteration()

    warnings.filterwarnings("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    timer = TimingCallback()
    options: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        accelerator=job.device,
        devices=1,
        max_epochs=-1,
        limit_val_batches=0,
        precision=job.precision,
        callbacks=[timer],
        **options,
    )
    trainer.fit(model, datamodule)
    return timer.meter.get_result() if seconds else {}
