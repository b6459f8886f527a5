"""A lazy view of node features."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.backends import get_backend
from pyg_sage_ext.backends.memory import transfer_tensor
from pyg_sage_ext.backends.rows import RowSelection
from pyg_sage_ext.ops.csr import CSR, move_tensor_fields
from pyg_sage_ext.ops.dispatch import is_eager, support_batched_grads
from pyg_sage_ext.ops.memory import allocate_like


@dataclass(frozen=True)
class FeatureView:
    """A lazy view of `matrix[index] * scale + offset`; kernels gather it without a copy.

    It takes no gradient. A sparse matrix is a `CSR` whose targets are its rows and whose weights
    are its values. `scale` and `offset` have the shape `[channels]`.
    """

    matrix: Tensor | CSR
    index: Tensor | None = None
    scale: Tensor | None = None
    offset: Tensor | None = None

    @staticmethod
    def from_tensor(x: Features) -> FeatureView:
        """Wrap a dense or sparse `[num_nodes, channels]` tensor. A view is returned as it is."""
        if isinstance(x, FeatureView):
            return x
        if x.layout == torch.strided:
            return FeatureView(x)
        if x.requires_grad:
            raise ValueError("Sparse features take no gradient: pass `x.to_dense()`")
        entries = x.to_sparse_coo().coalesce()
        row, column = entries.indices()
        return FeatureView(CSR.from_edges(column, row, (x.size(1), x.size(0)), entries.values()))

    @property
    def values(self) -> Tensor:
        """The stored values of all rows."""
        values = self.matrix if isinstance(self.matrix, Tensor) else self.matrix.weight
        assert values is not None
        return values

    @property
    def dtype(self) -> torch.dtype:
        return (self.values if self.scale is None else self.scale).dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        """The size of the stored matrix."""
        return self.matrix.nbytes

    @property
    def shape(self) -> tuple[int, int]:
        matrix = self.matrix
        shape = matrix.shape if isinstance(matrix, Tensor) else (matrix.num_dst, matrix.num_src)
        return shape[0] if self.index is None else self.index.size(0), shape[1]

    def __getitem__(self, rows: Tensor | slice) -> FeatureView:
        if self.index is not None:
            return replace(self, index=self.index[rows])
        if isinstance(rows, Tensor):
            return replace(self, index=rows)
        if isinstance(self.matrix, Tensor):
            return replace(self, matrix=self.matrix[rows])
        return replace(self, matrix=self.matrix.select_targets(slice(*rows.indices(self.shape[0]))))

    def gather_rows(self) -> Tensor | CSR:
        """Return `matrix[index]`, sparse or dense as it is stored, and not scaled."""
        if self.index is None:
            return self.matrix
        if isinstance(self.matrix, CSR):
            return self.matrix.select_targets(self.index)
        out = allocate_like(self.matrix, *self.shape)
        return torch.index_select(self.matrix, 0, self.index, out=out)

    def to_dense(self) -> Tensor:
        """Return the view's values, `[num_rows, channels]`."""
        rows = self.gather_rows()
        if isinstance(rows, CSR):
            assert rows.weight is not None
            entries = rows.get_targets(), rows.col.long()
            rows = rows.weight.new_zeros(self.shape).index_put_(entries, rows.weight)
        if self.scale is None or self.offset is None:
            return rows
        is_copy = self.index is not None and rows.dtype == self.dtype
        out = rows if is_copy else allocate_like(self.scale, *rows.shape)
        return torch.addcmul(self.offset, rows, self.scale, out=out)

    def convert_values(self, dtype: torch.dtype) -> FeatureView:
        """Return the selected rows with their stored values in `dtype`."""
        if self.values.dtype == dtype:
            return self
        rows = self.gather_rows()
        if isinstance(rows, Tensor):
            return replace(self, matrix=rows.to(dtype), index=None)
        assert rows.weight is not None
        return replace(self, matrix=replace(rows, weight=rows.weight.to(dtype)), index=None)

    def to(self, device: torch.device | str) -> FeatureView:
        """Copy only the selected rows to `device`, unless they are there already."""
        view = self
        if self.device != torch.device(device) and isinstance(self.matrix, Tensor):
            view = replace(
                self, matrix=transfer_tensor(self.matrix, device, self.index), index=None
            )
        elif self.device != torch.device(device):
            view = replace(self, matrix=self.gather_rows(), index=None)
        return move_tensor_fields(view, device)


Features = Tensor | FeatureView


def to_dense(x: Features) -> Tensor:
    return x.to_dense() if isinstance(x, FeatureView) else x


def to_selection(x: Features) -> RowSelection:
    """Return dense features as the kernels take them."""
    if isinstance(x, Tensor):
        return RowSelection(x)
    return RowSelection(x.values, x.index, x.scale, x.offset)


def is_sparse(x: Features) -> bool:
    return isinstance(x, FeatureView) and isinstance(x.matrix, CSR)


def scale_columns(x: Features, scale: Tensor, offset: Tensor | None = None) -> Features:
    """Return `x * scale + offset`. A `FeatureView` stays lazy."""
    if not isinstance(x, FeatureView):
        return x * scale if offset is None else torch.addcmul(offset, x, scale)
    scale = scale.expand(x.shape[1])
    offset = torch.zeros_like(scale) if offset is None else offset
    if x.scale is not None and x.offset is not None:
        scale, offset = x.scale * scale, torch.addcmul(offset, x.offset, scale)
    return replace(x, scale=scale, offset=offset)


def convert_features(x: Features, dtype: torch.dtype) -> Features:
    """Return a view that yields `dtype`, and a tensor as it is."""
    if not isinstance(x, FeatureView):
        return x
    x = x.convert_values(dtype) if x.values.dtype == torch.float64 else x
    # A scaled view is converted as it is gathered.
    return x if x.dtype == dtype else scale_columns(x, torch.ones((), dtype=dtype, device=x.device))


class _SplitTargets(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
        return x.view_as(x), x[:count]

    @staticmethod
    @support_batched_grads
    def backward(ctx: Any, grad: Tensor, grad_dst: Tensor) -> tuple[Tensor, None]:
        grad[: grad_dst.size(0)] += grad_dst
        return grad, None


def split_targets(x: Features, count: int | None) -> tuple[Features, Features]:
    """Return `(x, x[:count])`, whose two gradients are summed without a padded copy."""
    if isinstance(x, Tensor) and x.requires_grad and is_eager(x):
        is_large = x.numel() > get_backend(x).TUNING.min_shared_grad_size
        if is_large:
            return _SplitTargets.apply(x, count)
    return x, x if count is None else x[:count]
