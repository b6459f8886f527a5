"""A running top-k, which skips the blocks of scores that cannot enter it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.backends import reference
from pyg_sage_ext.backends.cpu.compilation import compile_kernel
from pyg_sage_ext.backends.cpu.runtime import get_thread_count, get_thread_range, parallel_for

_BLOCK = 64
# Beyond this, inserting into a sorted row is slower than torch's selection.
_MAX_INSERTION_RANK = 256


def merge_top_k(scores: Tensor, indices: Tensor, products: Tensor, start: int) -> None:
    if scores.size(1) > _MAX_INSERTION_RANK:
        return reference.merge_top_k(scores, indices, products, start)
    parallel_for(
        _merge_kernel, get_thread_count(products.numel()), scores, indices, products, start
    )


@compile_kernel
def insert_sorted(scores: NDArray, items: NDArray, score: Any, item: int) -> None:
    """Insert into descending `scores` and their `items`, after any ties, and drop the last."""
    rank = len(scores) - 1
    while rank > 0 and score > scores[rank - 1]:
        scores[rank], items[rank] = scores[rank - 1], items[rank - 1]
        rank -= 1
    scores[rank], items[rank] = score, item


@compile_kernel
def _merge_kernel(
    thread: int, thread_count: int, scores: NDArray, indices: NDArray, products: NDArray, start: int
) -> None:
    for row in range(*get_thread_range(thread, thread_count, len(scores))):
        best, best_indices = scores[row], indices[row]
        for first in range(0, products.shape[1], _BLOCK):
            block, threshold, count = products[row, first : first + _BLOCK], best[-1], np.int32(0)
            for column in range(len(block)):  # This loop is vectorised.
                count += np.int32(block[column] > threshold)
            for column in range(len(block) if count else 0):
                if block[column] > best[-1]:
                    insert_sorted(best, best_indices, block[column], start + first + column)
