"""A fit in the groups that ArviZ and other netCDF readers expect."""

import json
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from orthocal import __version__
from orthocal.results.record import Record
from orthocal.storage.names import assign_legal_names, replace_unprintable
from orthocal.utilities.arrays import ColumnArray

if TYPE_CHECKING:
    from xarray import DataTree

Variables = dict[str, tuple[tuple[str, ...], ColumnArray, dict[str, str]]]


@dataclass(frozen=True)
class Group:
    """Each variable's dimensions, values and attributes, and the group's attributes."""

    variables: Variables
    attributes: dict[str, Any] = field(default_factory=dict)


def build_arviz_groups(record: Record) -> dict[str, Group]:
    """Return the draws and the data, with the seed, settings and versions as attributes."""
    versions = {"python": platform.python_version(), "numpy": np.__version__, "scipy": scipy.__version__}
    attributes = {
        "inference_library": "orthocal",
        "inference_library_version": __version__,
        "seed": record.seed,
        "settings": json.dumps(_collect_settings(record)),
        "versions": json.dumps(versions),
    }
    axes = ("chain", "draw")
    shape = record.draws[record.parameter_names[0]].shape
    indices: Variables = {
        axis: ((axis,), np.arange(size), {}) for axis, size in zip(axes, shape, strict=True)
    }
    observed = {output.name: output.measured.user_values for output in record.outputs}
    observed |= {
        f"{output.name}_censoring": output.measured.censoring_signs
        for output in record.outputs
        if output.measured.noise.censoring and f"{output.name}_censoring" not in observed
    }
    groups = {
        "/": Group({}, attributes),
        "posterior": Group(
            indices | _build_variables(record.draws | record.hyperparameters, axes), attributes
        ),
        "observed_data": Group(_build_variables(observed, ("row",))),
    }
    if record.input_space.names:
        labels = {
            name: tuple(map(replace_unprintable, texts)) for name, texts in record.input_space.labels.items()
        }
        inputs = replace(record.input_space, labels=labels).decode_columns(record.x)
        groups["constant_data"] = Group(_build_variables(inputs, ("row",)))
    return groups


def _collect_settings(record: Record) -> dict[str, Any]:
    return {
        "model": record.model_description,
        "priors": {parameter.name: parameter.prior_description for parameter in record.parameters},
        "fixed": record.fixed_values,
        "bias": record.bias_kind,
        "kernel": record.kernel.family,
        "loss": record.loss_description,
        "drivers": record.input_space.drivers,
        "noise": {output.name: output.measured.noise.name for output in record.outputs},
        "transform": record.get_measurements().transforms,
        "noise_priors": {
            output.name: output.noise_prior_description
            for output in record.outputs
            if output.noise_prior_description
        },
        "ess": record.diagnostics[record.parameter_names[0]].target_ess,
    }


def _build_variables(columns: Mapping[str, ColumnArray], dimensions: tuple[str, ...]) -> Variables:
    """Return `columns` under legal netCDF names. A renamed variable has its original name in `long_name`."""
    legal_names = assign_legal_names(columns, reserved=dimensions)
    return {
        legal_names[name]: (
            dimensions,
            values.astype(np.int8) if values.dtype == bool else values,  # netCDF has no Boolean type
            {} if legal_names[name] == name else {"long_name": replace_unprintable(name)},
        )
        for name, values in columns.items()
    }


def to_datatree(record: Record) -> DataTree:
    """Return the groups that ArviZ finds in a saved file."""
    from xarray import Dataset, DataTree

    groups = build_arviz_groups(record)
    return DataTree.from_dict(
        {name: Dataset(group.variables, attrs=group.attributes) for name, group in groups.items()}
    )
