"""The assignment of nodes to train, val and test: by a column, by time, or by a hash of the id."""

import re

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pyg_sage_ext.graph.schema import SplitRule
from pyg_sage_ext.io.tables.cells import ISO_DATE, MISSING, parse_number
from pyg_sage_ext.io.tables.database import format_examples
from pyg_sage_ext.io.tables.options import TableOptions

CONTEXT, TRAIN, VAL, TEST = -1, 0, 1, 2

_SPLIT_CODES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(MISSING, CONTEXT),
}

# The fractions of nodes before validation starts, and before testing does.
_QUANTILES = 0.7, 0.85

_MAX_HASH = 2**64 - 1


def parse_split_column(cells: pa.Array, location: str, strict: bool) -> NDArray:
    """Return each cell's split code. Unless `strict`, an unknown word is context."""
    encoded = cells.fill_null("").dictionary_encode()
    words = encoded.dictionary.to_pylist()
    if strict and (invalid := [word for word in words if word.lower() not in _SPLIT_CODES]):
        found = format_examples(invalid)
        raise ValueError(f"{location} should hold train, val, test or nothing, but has {found}")
    codes = np.array([_SPLIT_CODES.get(word.lower(), CONTEXT) for word in words], np.int8)
    return codes[encoded.indices.to_numpy()]


def split_at_cutoffs(values: NDArray, cutoffs: list[float]) -> NDArray:
    """Return the split code of each time or hash. NaN tests, as no training node lacks a time."""
    return np.searchsorted(np.array(cutoffs, values.dtype), values, "right").astype(np.int8)


def choose_hash_cutoffs(hashes: NDArray) -> list[int]:
    """Return the first of the labelled nodes' `hashes` that validates, and the first that tests."""
    ordered = np.sort(hashes)
    ranks = [int(np.ceil(quantile * len(ordered))) for quantile in _QUANTILES]
    return [int(ordered[rank]) if rank < len(ordered) else _MAX_HASH for rank in ranks]


def choose_time_cutoffs(
    times: NDArray, is_date: bool, val_from: object, test_from: object, location: str
) -> list[float]:
    """Return the first time that validates, and the first that tests.

    Nodes of one time stay together, so a default cutoff is the change of time nearest its quantile.
    """
    if missing := int(np.isnan(times).sum()):
        raise ValueError(f"{location} has {missing} missing values, but each node needs a time")
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 2:
        raise ValueError(f"{location} holds one time only, so it cannot split past from future")
    earlier_fraction = (counts.cumsum() - counts) / len(times)

    def find_cutoff(quantile: float, limit: float) -> float:
        allowed = np.flatnonzero((distinct < limit) & (earlier_fraction > 0))
        if len(allowed) == 0:
            return limit
        return float(distinct[allowed[np.abs(earlier_fraction[allowed] - quantile).argmin()]])

    if test_from is None:
        test_cutoff = find_cutoff(_QUANTILES[1], np.inf)
    else:
        test_cutoff = _parse_cutoff(test_from, is_date, "test_from", location)
    if test_cutoff > distinct[-1]:
        raise ValueError(f"{location}: no time is as late as `test_from={test_from!r}`")
    if val_from is None:
        quantile = np.mean(times < test_cutoff) * _QUANTILES[0] / _QUANTILES[1]
        val_cutoff = find_cutoff(quantile, test_cutoff)
    else:
        val_cutoff = _parse_cutoff(val_from, is_date, "val_from", location)
    if not distinct[0] < val_cutoff <= test_cutoff:
        raise ValueError(f"{location}: `val_from` must lie between its first time and `test_from`")
    return [val_cutoff, test_cutoff]


def _parse_cutoff(value: object, is_date: bool, name: str, location: str) -> float:
    """Return `value` in the column's unit. Among dates, a year or a month means its first day."""
    text = str(value).strip()
    if is_date and re.fullmatch(r"\d{4}(-\d\d)?", text):
        text = (text + "-01-01")[:10]
    cutoff = parse_number(text)
    if cutoff is None or np.isnan(cutoff) or bool(ISO_DATE.match(text)) != is_date:
        expected = "dates: give a year, a month or an ISO date" if is_date else "numbers: give one"
        raise ValueError(f"`{name}={value!r}` does not fit {location}, which holds {expected}")
    return cutoff


def is_rule_replaced(options: TableOptions, rule: SplitRule) -> bool:
    """Whether `options` ask for another split than a schema's `rule`."""
    if (column := options.split or options.time) is not None:
        has_cutoff = options.val_from is not None or options.test_from is not None
        is_same = column.casefold() == (rule.column or "").casefold()
        return has_cutoff or bool(options.split) or not is_same or rule.kind == "column"
    return options.split_seed is not None and (rule.kind, rule.seed) != ("hash", options.split_seed)
