"""Measurements beyond a detection limit: text such as "<0.05" in `y`, and the limits of a `Noise`."""

from typing import Any

import numpy as np

from orthocal.data.containers import convert_to_array
from orthocal.data.inputs import convert_to_floats
from orthocal.data.output_transform import OutputTransform
from orthocal.errors import InputError
from orthocal.noise.censoring import Censoring
from orthocal.noise.specification import Noise
from orthocal.utilities.arrays import FloatArray
from orthocal.utilities.inequalities import split_inequality


def read_censored_column(column: Any, argument_name: str) -> tuple[FloatArray, FloatArray]:
    """Return each row's value or limit, and its sign as in `Censoring`, which is 0 for a plain number."""
    array = convert_to_array(column, argument_name)
    if array.dtype.kind not in "OUT":
        values = convert_to_floats(array, argument_name)
        return values, np.zeros(len(values))
    cells, signs = array.astype(object).ravel(), np.zeros(array.size)
    for row, cell in enumerate(cells):
        signs[row], cells[row] = split_inequality(cell)
    return convert_to_floats(cells.reshape(array.shape), argument_name), signs


def apply_detection_limits(
    values: FloatArray, signs: FloatArray, noise_setting: Any
) -> tuple[FloatArray, FloatArray]:
    """Return `values` and `signs` with plain numbers censored at the limits of `noise_setting`."""
    limits = noise_setting.detection_limits if isinstance(noise_setting, Noise) else (None, None)
    for sign, limit in zip((-1, 1), limits, strict=True):
        if limit is not None:
            is_beyond = (signs == 0) & (sign * values >= sign * limit)
            values, signs = np.where(is_beyond, limit, values), np.where(is_beyond, sign, signs)
    return values, signs


def build_censoring(
    values: FloatArray, signs: FloatArray, transform: OutputTransform, argument_name: str
) -> Censoring | None:
    """Return the censored rows, or None if there are none. `values` are in the user's units."""
    rows = np.flatnonzero(signs)
    if not rows.size:
        return None
    if len(rows) == np.count_nonzero(~np.isnan(values)):
        raise InputError(
            f"Every measurement of {argument_name} is censored at a detection limit, so none gives its size. "
            "Check that the limits are in its units, add measurements within them, or leave this output out."
        )
    limits = transform.apply_to(values[rows])
    if (invalid_rows := rows[~np.isfinite(limits)]).size:
        raise InputError(
            f"{argument_name} row {invalid_rows[0]} has the detection limit {values[invalid_rows[0]]:g}. "
            f"With transform='{transform}', give a {transform.domain_description} limit."
        )
    return Censoring(rows, limits, signs[rows], np.zeros(len(rows)))
