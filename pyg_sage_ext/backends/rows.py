"""The operand of the kernels that gather their input."""

from typing import NamedTuple

from torch import Tensor


class RowSelection(NamedTuple):
    """`matrix[index] * scale + offset`, where `scale` and `offset` are both given or neither."""

    matrix: Tensor
    index: Tensor | None = None  # type: ignore[assignment]
    scale: Tensor | None = None
    offset: Tensor | None = None
