"""Validation of what a Python model or jacobian returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orthocal.data.containers import UnitsError, convert_to_array, get_row_index
from orthocal.errors import InputError
from orthocal.utilities.arrays import FloatArray

# An inverse FFT or an eigenvalue solver leaves imaginary rounding errors of about this relative size.
_IMAGINARY_TOLERANCE = 1e-9


class OutputShapeError(InputError):
    """The model ran, but what it returned does not match the inputs and outputs."""


class InvalidOutputError(InputError):
    """The model returned complex numbers or units. That stops the calibration instead of ruling out one θ."""


def convert_to_real(result: Any) -> FloatArray:
    """Return `result` as an array of real numbers, with NaN for masked and missing elements."""
    try:
        values = convert_to_array(result, "The model's return value")
    except UnitsError as error:
        raise InvalidOutputError(str(error)) from None
    except InputError as error:
        raise OutputShapeError(str(error)) from None
    if result is None or values.dtype.kind not in "biufcO":
        raise OutputShapeError(
            f"The model returned {result!r:.60}. It must return numbers, one for each row of x."
        )
    if values.dtype == object:
        values = np.where(np.equal(values, np.array(None)), np.nan, values).astype(complex)
    if values.dtype.kind != "c":
        return values
    is_finite = np.isfinite(values)
    scale = np.abs(np.atleast_1d(values)).max(axis=-1, keepdims=True, where=is_finite, initial=0)
    is_complex = is_finite & (np.abs(values.imag) > _IMAGINARY_TOLERANCE * scale)
    if is_complex.any():
        raise InvalidOutputError(
            f"The model returned complex values, such as {values.flat[is_complex.argmax()]:.4g}. Return the "
            "real quantity that was measured, such as np.abs(z), or z.real and z.imag as two outputs. Where a "
            "complex value means that the parameters are invalid, return NaN."
        )
    return np.where(is_finite, values.real, np.nan)


def require_input_order(result: Any, x: Any, inputs: Mapping[str, FloatArray]) -> None:
    """Raise if the index of a pandas or xarray `result` shows that the model reordered the rows of `x`."""
    index = get_row_index(result)
    if index is None or index.nlevels > 1 or index.dtype.kind not in "iuf":
        return
    labels = np.asarray(index)
    references = [*inputs.values(), np.arange(len(labels))]
    # An integer index that is a permutation of an input may be unrelated to it; a float index is not.
    candidates = list(inputs.values()) if labels.dtype.kind == "f" else []
    if (frame_index := get_row_index(x)) is not None:
        references.append(np.asarray(frame_index))
        candidates.append(np.asarray(frame_index))
    if any(np.array_equal(labels, reference) for reference in references):
        return
    if any(np.array_equal(np.sort(labels), np.sort(candidate)) for candidate in candidates):
        raise OutputShapeError(
            "The model returned values whose index is in a different order from the rows of x. Return them in "
            "the order of x, as with result.reindex(x.index), or as an array if they are in that order already."
        )
