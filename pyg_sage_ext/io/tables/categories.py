"""Categories to features: one-hot, or multi-hot where a cell lists several."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pyg_sage_ext.graph.schema import Column
from pyg_sage_ext.io.tables.cells import choose_spellings
from pyg_sage_ext.io.tables.text import count_words

MAX_CATEGORIES = 1000

# Each separator, and the highest mean word count of its items; longer items are text.
_SEPARATORS = {"|": 4.0, ";": 3.0, ",": 1.5}


def infer_separator(counts: Mapping[str, int]) -> str | None:
    """Return what separates the categories in a cell, if the cells, with these counts, list any."""
    total = sum(counts.values())
    if total and all(cell[:1] == "[" and cell[-1:] == "]" for cell in counts):
        return ","
    for separator, max_words in _SEPARATORS.items():
        if sum(n for cell, n in counts.items() if separator in cell) < max(0.02 * total, 1):
            continue
        items: Counter[str] = Counter()
        for cell, count in counts.items():
            items.update(dict.fromkeys(split_items(cell, separator), count))
        words = sum(count_words(item) * count for item, count in items.items())
        # Items recur, in lists of several lengths. The parts of `Portland, OR` do not.
        is_recurring = len(items) <= len(counts)
        is_recurring &= separator == "|" or len({cell.count(separator) for cell in counts}) > 1
        is_recurring |= separator == "|" and (total < 20 or len(items) <= items.total() / 2)
        if is_recurring and words <= max_words * items.total():
            return separator
    return None


def split_items(cell: str, separator: str | None) -> list[str]:
    """Return the categories that `cell` lists, with or without brackets and quotes."""
    if not separator:
        return [cell]
    if cell[:1] == "[" and cell[-1:] == "]":
        quoted = re.findall(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*(?:,|$)""", cell[1:-1])
        items = (
            ["".join(groups) for groups in quoted]
            if separator == ","
            else cell[1:-1].split(separator)
        )
    else:
        items = cell.split(separator)
    return [item for item in map(str.strip, items) if item]


def fit_categories(name: str, cells: pa.Array, separator: str | None, decimal: str) -> Column:
    """Choose the commonest categories. A `separator` of `None` is inferred, and '' is none."""
    cell_counts = Counter(cells.drop_null().to_pylist())
    separator = infer_separator(cell_counts) if separator is None else separator
    items = [item for cell in cell_counts.elements() for item in split_items(cell, separator)]
    counts = Counter(map(choose_spellings(Counter(items), decimal).__getitem__, items))
    if not counts:
        raise ValueError("it is empty on training nodes")
    common = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
    options = {"separator": separator} if separator else {}
    return Column(name, "categorical", len(common), sorted(common), options=options)


def encode_categories(column: Column, cells: pa.Array, fold: Callable[[str], str]) -> NDArray:
    """Return a 0/1 matrix `[len(cells), column.width]`. Categories match after `fold`."""
    positions = {fold(value): position for position, value in enumerate(column.values)}
    encoded, separator, fold = (
        cells.dictionary_encode(),
        column.options.get("separator"),
        functools.cache(fold),
    )
    # The last row is for a missing cell, and the last column for an unknown category.
    flags = np.zeros((len(encoded.dictionary) + 1, column.width + 1), bool)
    for row, cell in enumerate(encoded.dictionary.to_pylist()):
        flags[row, [positions.get(fold(item), -1) for item in split_items(cell, separator)]] = True
    return flags[encoded.indices.fill_null(-1).to_numpy(), :-1]
