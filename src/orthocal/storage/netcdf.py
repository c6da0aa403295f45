"""The saved fit: one netCDF file, with groups for ArviZ and one more from which the record is rebuilt."""

import hashlib
import io
import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from orthocal import __version__
from orthocal.errors import InputError
from orthocal.models.base import Model
from orthocal.results.record import Record
from orthocal.results.stored_model import store_values
from orthocal.storage.arviz import Group, build_arviz_groups
from orthocal.storage.migrations import migrate_structure
from orthocal.storage.packing import pack, unpack
from orthocal.storage.schema import FORMAT_VERSION, SCHEMA, SavedFit
from orthocal.utilities.files import replace_atomically

_GROUP_NAME = "orthocal"
_VARIABLE_NAMES = ("structure", "arrays", "checksum")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_REMEDY = "Copy it again, or repeat the fit with the same seed."


def save_fit(record: Record, model: Model, path: str | PathLike[str], overwrite: bool) -> None:
    """Write a fit atomically. Unless `overwrite` is true, replace only an empty file or the same fit."""

    def refuse_different_file() -> None:
        if (
            not overwrite
            and Path(path).is_file()
            and Path(path).stat().st_size
            and not contains_fit(path, record)
        ):
            raise InputError(
                f"{path} exists and does not hold this result. Choose another name, or pass overwrite=True."
            )

    refuse_different_file()  # before `store_values` runs the model
    with replace_atomically(path, before_replace=refuse_different_file) as staged_path:
        values = None if record.formulas or record.emulation else store_values(record, model)
        groups = build_arviz_groups(record) | {_GROUP_NAME: _build_record_group(SavedFit(record, values))}
        staged_path.write_bytes(_encode_netcdf(groups))


def _build_record_group(saved_fit: SavedFit) -> Group:
    structure, arrays = pack(saved_fit, SCHEMA)
    contents = zip(_VARIABLE_NAMES, (structure, arrays, _compute_checksum(structure, arrays)), strict=True)
    return Group(
        {name: ((f"{name}_byte",), np.frombuffer(content, np.uint8), {}) for name, content in contents},
        {"format_version": FORMAT_VERSION},
    )


def _encode_netcdf(groups: dict[str, Group]) -> memoryview:
    """Build the file in memory: HDF5 does not recover from a full disk, and its locks fail on shared ones."""
    import h5netcdf  # xarray would call it too, after importing Dask for a second
    import h5py

    content = io.BytesIO()
    with h5netcdf.File(content, "w") as root:
        for group_name, group in groups.items():
            target = root if group_name == "/" else root.create_group(group_name)
            target.attrs.update(group.attributes)
            for name, (dimensions, values, attributes) in group.variables.items():
                for dimension, size in zip(dimensions, values.shape, strict=True):
                    if dimension not in target.dimensions:
                        target.dimensions[dimension] = size
                dtype = h5py.string_dtype() if values.dtype.kind == "U" else values.dtype
                variable = target.create_variable(name, dimensions, dtype, values.astype(dtype, copy=False))
                variable.attrs.update(attributes)
    return content.getbuffer()


def contains_fit(path: str | PathLike[str], record: Record) -> bool:
    """Return whether `path` is a saved fit with the model, measurements and draws of `record`."""
    try:
        return _pack_result(read_fit(path).record) == _pack_result(record)
    except InputError:
        return False


def _pack_result(record: Record) -> tuple[bytes, bytes]:
    measured = [output.measured for output in record.outputs]
    problem = (record.model_description, record.bias_kind, record.input_space, record.x, measured)
    return pack((problem, record.draws, record.hyperparameters), SCHEMA)


def read_fit(path: str | PathLike[str]) -> SavedFit:
    """Return the contents of a saved fit of any format version, or raise an `InputError` that names the fault."""
    version, (structure_json, arrays, checksum) = _read_file(path)
    if _compute_checksum(structure_json, arrays) != checksum:
        raise InputError(f"{path} is damaged: its contents have changed since it was saved. {_REMEDY}")
    try:
        structure = json.loads(bytes(structure_json))
        migrate_structure(structure, version)
        return unpack(SavedFit, structure, arrays, SCHEMA)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged: its structure does not match its format version, {version} ({error}). {_REMEDY}"
        ) from None


def _read_file(path: str | PathLike[str]) -> tuple[int, list[memoryview]]:
    import h5py

    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    with file:
        if file.read(len(_HDF5_SIGNATURE)) != _HDF5_SIGNATURE:
            raise InputError(f"{path} is not a saved fit, or is damaged. Give a file that `save` wrote.")
        try:
            with h5py.File(file) as root:
                return _read_record_group(root, path, file.seek(0, io.SEEK_END))
        except InputError:
            raise
        except (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise InputError(f"{path} is damaged or cut short ({error}). {_REMEDY}") from None


def _read_record_group(root: Any, path: str | PathLike[str], file_size: int) -> tuple[int, list[memoryview]]:
    """Return the format version and the contents of `_VARIABLE_NAMES`."""
    if _GROUP_NAME not in root:
        raise InputError(f"{path} is not a fit saved by orthocal: it has no group {_GROUP_NAME!r}.")
    group = root[_GROUP_NAME]
    version = np.asarray(group.attrs["format_version"]).item()
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} is in a newer format (version {version}), and orthocal {__version__} reads up to version "
            f"{FORMAT_VERSION}. To open it, upgrade orthocal."
        )
    if any(group[name].nbytes > file_size for name in _VARIABLE_NAMES):
        raise ValueError("a variable is larger than the file")
    return version, [memoryview(group[name][:]) for name in _VARIABLE_NAMES]


def _compute_checksum(structure: bytes | memoryview, arrays: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(structure)
    digest.update(arrays)
    return digest.digest()
