"""Metadata that array containers carry and `np.asarray` discards: units, masks and row indices.

Containers are recognised by their attributes, so none of their libraries is imported.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orthocal.errors import InputError
from orthocal.utilities.arrays import ColumnArray

_PLAIN_TYPES = frozenset({float, int, bool, str, np.float64, np.int64, np.bool_, np.str_})


class UnitsError(InputError):
    """A value is a quantity with units."""


def convert_to_array(values: Any, argument: str) -> ColumnArray:
    """Return `values` as an array, with NaN or None for masked elements. Quantities with units are refused."""
    if type(values) is np.ndarray and values.dtype != object:
        return values
    if type(values) in _PLAIN_TYPES:
        return np.asarray(values)
    require_eager(values, argument)
    try:
        array = np.asarray(_unwrap_container(values, argument))
    except InputError:
        raise
    except ValueError:
        raise InputError(
            f"{argument} has rows of different lengths. Give every row the same columns. "
            "Pad curves that stop early with NaN."
        ) from None
    if array.dtype == object and not _PLAIN_TYPES.issuperset(map(type, array.flat)):
        elements = (_unwrap_container(element, argument) for element in array.flat)
        return np.fromiter(elements, dtype=object, count=array.size).reshape(array.shape)
    return array


def _unwrap_container(values: Any, argument: str) -> Any:
    require_unitless(values, argument)
    if isinstance(values, list | tuple) and not _PLAIN_TYPES.issuperset(map(type, values)):
        return [_unwrap_container(element, argument) for element in values]
    if type(values).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        data = np.asarray(values)
        if not np.any(values.mask):
            return data
        if data.dtype.kind in "biufc":
            return np.where(values.mask, np.nan, data)
        return data if data.dtype.kind in "mMV" else np.where(values.mask, np.array(None), data)
    return values


def require_eager(table: Any, argument: str) -> None:
    """Raise `InputError` for a lazy query, which has column names but no values."""
    if hasattr(type(table), "collect"):
        raise InputError(
            f"{argument} is a {type(table).__name__}, which holds a query and no values. "
            "Pass the result of its collect() method."
        )


def require_unitless(values: Any, argument: str) -> None:
    """Raise `InputError` for a pint, astropy or unyt quantity, alone or inside a Series or DataArray."""
    if hasattr(type(values), "iloc"):
        values = getattr(values, "dtype", None)
    elif hasattr(type(values), "dims"):
        values = values.data if hasattr(type(values), "data") else None
    unit = getattr(values, "units", None)
    unit = getattr(values, "unit", None) if unit is None else unit
    # A string is metadata on other types, such as the resolution of a timestamp.
    if unit is not None and (isinstance(values, np.ndarray) or not isinstance(unit, str)):
        raise UnitsError(
            f"{argument} is a quantity with units ({str(unit) or 'dimensionless'}), and orthocal does not "
            "convert units. Convert it to plain numbers in the units that the model uses: "
            "quantity.m_as('m') in pint, or quantity.to_value('m') in astropy and unyt."
        )


def get_unit_attribute(values: Any) -> str:
    """Return the `units` attribute of an xarray DataArray or a pandas Series, or an empty string."""
    attributes = getattr(values, "attrs", None)
    unit = attributes.get("units") if isinstance(attributes, Mapping) else None
    return unit.strip() if isinstance(unit, str) else ""


def get_row_index(values: Any) -> Any:
    """Return the pandas Index that labels the rows of a pandas or xarray object, or None."""
    if hasattr(type(values), "indexes") and hasattr(type(values), "data"):
        return values.indexes.get(values.dims[0]) if values.dims else None
    index = getattr(values, "index", None)
    return index if hasattr(index, "equals") else None


def require_aligned(columns: Mapping[str, Any]) -> None:
    """Raise `InputError` if row indices differ, since rows are matched by position. Keys name the arguments."""
    indices = [
        (name, index) for name, values in columns.items() if (index := get_row_index(values)) is not None
    ]
    for name, index in indices[1:]:
        first_name, first_index = indices[0]
        # Callers report different lengths.
        if len(index) == len(first_index) and not index.equals(first_index):
            raise InputError(
                f"{first_name} and {name} have different indices, so their rows may not correspond. Take both "
                "from one DataFrame or Dataset, or align them with reindex_like(). If the rows do correspond "
                "by position, pass to_numpy() of each."
            )


def convert_labelled_series(setting: Any) -> Any:
    """Return a pandas Series that is indexed by names as a dict, and any other value unchanged."""
    index = get_row_index(setting) if getattr(setting, "ndim", 0) == 1 else None
    if index is None or not len(index) or not all(isinstance(label, str) for label in index):
        return setting
    return dict(zip(index, convert_to_array(setting, "A setting").tolist(), strict=True))
