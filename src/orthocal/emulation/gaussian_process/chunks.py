"""Evaluation of batched functions in chunks whose temporary arrays fit in the processor's cache."""

from collections.abc import Callable

import numpy as np

from orthocal.utilities.arrays import FloatArray, split_into_batches

# Elements in each temporary array: 320 kB, which fits in a level-2 cache.
_CHUNK_ELEMENT_COUNT = 40_000
# Matrix products with fewer rows are inefficient.
_MIN_CHUNK_ROW_COUNT = 16


def apply_in_chunks(
    function: Callable[..., FloatArray], elements_per_row: int, *arrays: FloatArray
) -> FloatArray:
    """Return `function(*arrays)`, evaluated on consecutive chunks of rows.

    Args:
        function: maps arrays with a common leading axis to one array with that axis, row by row.
        elements_per_row: the size of the largest temporary array in `function`, for one row.
        *arrays: the arguments, each (rows, ...).
    """
    max_element_count = max(_CHUNK_ELEMENT_COUNT, _MIN_CHUNK_ROW_COUNT * elements_per_row)
    chunks = split_into_batches(len(arrays[0]), elements_per_row, max_element_count)
    if len(chunks) <= 1:
        return function(*arrays)
    return np.concatenate([function(*(array[chunk] for array in arrays)) for chunk in chunks])
