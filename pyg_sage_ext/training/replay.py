"""A step's forward and backward passes as one CUDA graph, and the conditions for replaying it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook
from torchmetrics import Metric

from pyg_sage_ext.backends import capture, get_backend
from pyg_sage_ext.backends.tuning import MAX_FANOUT
from pyg_sage_ext.graph.indexed import IndexedGraph
from pyg_sage_ext.nn.conv.lstm import LSTMSAGEConv
from pyg_sage_ext.ops.features import is_sparse
from pyg_sage_ext.sampling.batch import MiniBatch

# Modules of other packages may read the device, or count the rows of a padded batch.
_KNOWN_PACKAGES = {"pyg_sage_ext", "torch", "torch_geometric", "torchmetrics"}


def can_replay_steps(datamodule: Any, graph: IndexedGraph, fanouts: Sequence[int]) -> bool:
    """Whether the steps of `datamodule` may be padded, and replayed without their Python."""
    trainer = datamodule.trainer
    if trainer is None or trainer.state.status != "running":
        return False
    model, device = trainer.lightning_module, trainer.strategy.root_device
    packages = {type(item).__module__.split(".")[0] for item in (datamodule, *model.modules())}
    return (
        get_backend(torch.empty(0, device=device)).TUNING.replays_steps
        and trainer.world_size == 1  # A capture has not been tested beside NCCL.
        and graph.device == device
        and all(x.device == device and not is_sparse(x) for x in graph.x_dict.values())
        and packages <= _KNOWN_PACKAGES
        and model.external is None
        and not any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules())
        and model._compiler_ctx is None
        and not _ModelState(model).has_hooks()
        # A capacity depends on earlier batches, and dropout on it: a resumed run would differ.
        and not torch.are_deterministic_algorithms_enabled()
        # The loss is scaled after a replay has computed the gradients, which would underflow.
        and trainer.precision not in ("16-mixed", "16-true", "64-true")
        and max(fanouts) <= MAX_FANOUT
        and not (has_lstm(model) and -1 in fanouts)
    )


def has_lstm(model: Module) -> bool:
    return any(isinstance(module, LSTMSAGEConv) for module in model.modules())


def replay_loss(model: Any, batch: MiniBatch) -> Tensor:
    """Return `model.compute_loss(batch)`: directly at first, and from then on by a replay."""
    assert batch.captures is not None
    step = batch.captures.get(id(batch.n_id))
    if step is None or not step.is_current(model, batch):
        batch.captures[id(batch.n_id)] = _CapturedStep(model, batch)
        return model.compute_loss(batch)
    if step.call is None:
        step.capture_step(model, batch)
    return _ReplayedLoss.apply(step.call, *step.parameters.values())


class _ModelState:
    """The Python values that a step reads, and that a callback may change between steps."""

    def __init__(self, model: Module) -> None:
        modules = [vars(m) for m in model.modules() if not isinstance(m, Metric)]
        # The top module's own numbers are Lightning's, or belong to validation.
        self._scalars = [
            (fields, name)
            for fields in modules[1:]
            for name, value in fields.items()
            if isinstance(value, int | float)
        ]
        tables = [(name, table) for fields in modules for name, table in fields.items()]
        self._hooks = [t for name, t in tables if name.endswith("_hooks") and "ward_" in name]
        self._members = [
            t for name, t in tables if name in ("_parameters", "_buffers", "_modules") and t
        ]
        self._parameters = list(model.parameters())

    def has_hooks(self) -> bool:
        return any(self._hooks) or bool(_has_any_global_hook())

    def read_values(self) -> list[Any]:
        return [
            [fields[name] for fields, name in self._scalars],
            [id(member) for table in self._members for member in table.values()],
            [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters],
            torch.backends.cuda.matmul.fp32_precision,
        ]


class _CapturedStep:
    """The capture of a step on one batch, and the state of both for which it holds."""

    def __init__(self, model: Module, batch: MiniBatch) -> None:
        self.call: capture.CapturedCall[tuple[Tensor | None, ...]] | None = None
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._model, self._state = model, _ModelState(model)
        self._values = self._state.read_values()
        self._inputs = batch.list_inputs()

    def is_current(self, model: Module, batch: MiniBatch) -> bool:
        return (
            model is self._model
            and [*map(id, batch.list_inputs())] == [*map(id, self._inputs)]
            and self._state.read_values() == self._values
            and not self._state.has_hooks()
        )

    def capture_step(self, model: Module, batch: MiniBatch) -> None:
        assert batch.captures is not None
        # Autograd would synchronise with the stream on which a parameter was first used, which DDP
        # remembers. A new alias of its memory has no such stream.
        aliases: dict[str, Tensor] = {
            f"model.{n}": torch.nn.Parameter(p.detach()) for n, p in self.parameters.items()
        }
        device, wrapper = batch.n_id.device, _LossModule(model)

        def compute_grads() -> tuple[Tensor | None, ...]:
            loss = torch.func.functional_call(wrapper, aliases, (batch,))
            with torch.autocast(device.type, enabled=False):
                grads = torch.autograd.grad(loss, [*aliases.values()], allow_unused=True)
            # The fused optimiser needs each gradient in its parameter's layout.
            return loss.detach(), *(None if grad is None else grad.contiguous() for grad in grads)

        sibling = next((step.call for step in batch.captures.values() if step.call), None)
        self.call = capture.CapturedCall(compute_grads, device, sibling)


class _LossModule(Module):
    """`compute_loss` as the `forward` that `functional_call` runs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: MiniBatch) -> Tensor:
        return self.model.compute_loss(batch)


class _ReplayedLoss(torch.autograd.Function):
    """Hands a replay's gradients to autograd, so that DDP, clipping and accumulation see them."""

    @staticmethod
    def forward(ctx: Any, call: Any, *parameters: Tensor) -> Tensor:
        call.replay()
        loss, *ctx.grads = call.output
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = iter(torch._foreach_mul([g for g in ctx.grads if g is not None], grad))
        return None, *(None if g is None else next(scaled) for g in ctx.grads)
