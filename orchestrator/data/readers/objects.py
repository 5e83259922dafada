"""DataFrames, Datasets and lists of dicts."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from orchestrator.data.readers.columnar import BATCH_ROWS, cells_of, require_distinct
from orchestrator.data.rows import Row, RowError, measured, shown


def read_object(rows: Any) -> Iterator[Row]:
    if isinstance(rows, list):
        unchecked = iter(rows)
    elif hasattr(rows, "iloc"):
        require_distinct(map(str, rows.columns), 0)
        frames = (rows.iloc[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS))
        unchecked = (cells for frame in frames for cells in frame.to_dict("records"))
    else:
        unchecked = cells_of(rows.with_format("arrow").iter(BATCH_ROWS), 0)
    for number, cells in enumerate(unchecked, start=1):
        if not isinstance(cells, Mapping):
            raise RowError(f"{shown(cells)} is not a dict of columns.", (0, number))
        row = measured((0, number), dict(cells))  # first, as it is what stops a list that holds itself
        yield row._replace(cells=_plain(row.cells))


def _plain(value: Any, in_array: bool = False) -> Any:
    """Puts Python's own types in the place of NumPy's, and None for what pandas calls missing."""
    if type(value) is str:
        return value
    if isinstance(value, Mapping):
        # Arrays of dicts come from Arrow, which has filled the dicts with nulls.
        return {str(key): _plain(inner, in_array) for key, inner in value.items() if not (in_array and inner is None)}
    if isinstance(value, list | tuple):
        return [_plain(inner, in_array) for inner in value]
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), in_array=True)
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    return value
