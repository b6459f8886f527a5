"""Weights whose dimensions, unlike those of PyG's `Linear`, may all be inferred from an input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import UninitializedParameter


def is_lazy(weight: Tensor | None) -> bool:
    # torch's function of this name would break a compiled graph.
    return isinstance(weight, UninitializedParameter)


class LazyWeights(torch.nn.Module):
    """Parameters that get their shapes from `init_weights`, or from a state dict."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        for name in names:
            setattr(self, name, UninitializedParameter())

    @property
    def is_built(self) -> bool:
        return not any(map(is_lazy, self._parameters.values()))

    def init_weights(self, **shapes: tuple[int, ...]) -> None:
        if not self.is_built:
            for name, parameter in self.named_parameters():
                parameter.materialize(shapes[name])  # type: ignore[attr-defined]
            self.reset_parameters()

    def get_fan_in(self) -> int:
        """Return the fan-in. As in torch, parameters start uniform within `1 / sqrt(fan_in)`."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        for parameter in self.parameters() if self.is_built else ():
            bound = self.get_fan_in() ** -0.5
            torch.nn.init.uniform_(parameter, -bound, bound)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars or not self.is_built)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, parameter in self.named_parameters():
            saved = state_dict.get(prefix + name)
            if is_lazy(parameter) and saved is not None and not is_lazy(saved):
                parameter.materialize(saved.shape)  # type: ignore[attr-defined]
        super()._load_from_state_dict(state_dict, prefix, *args)


class LazyLinear(LazyWeights):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, bias: bool) -> None:
        super().__init__("weight", *["bias"] * bias)
        if not bias:
            self.register_parameter("bias", None)

    def get_fan_in(self) -> int:
        return self.weight.size(1)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)
