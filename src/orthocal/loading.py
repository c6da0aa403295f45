"""`load`: restoring a saved fit and its model."""

from os import PathLike
from typing import Any

from orthocal.errors import InputError
from orthocal.fit import Fit
from orthocal.models.direct import DirectModel
from orthocal.models.function import build_transformed_call
from orthocal.results.model_check import describe_model_change, read_reference_values
from orthocal.results.record import Record
from orthocal.results.stored_model import StoredModel
from orthocal.storage.netcdf import read_fit
from orthocal.utilities.arrays import select_evenly_spaced


def load(path: str | PathLike[str], model: Any = None) -> Fit:
    """Open a fit that `Fit.save` wrote. No code in the file is run.

    Args:
        path: the saved fit.
        model: the Python function that was calibrated, to predict at inputs that were not measured. It is
            checked against values stored in the file. A formula or an emulator is in the file already.

    Raises:
        InputError: the file is damaged, newer than this release or not a saved fit; or `model` has different values.
    """
    saved = read_fit(path)
    record = saved.record
    if record.emulation:
        from orthocal.model_sources.emulator import restore_emulated_model

        return Fit(record, restore_emulated_model(record, record.emulation))
    if saved.values is None:
        if isinstance(model, str) and "".join(model.split()) != "".join(record.model_description.split()):
            raise InputError(
                f"{path} holds its own formula, {record.model_description!r}. Leave the model out."
            )
        return Fit(record, _build_direct_model(record.formulas, record))
    if model is None:
        return Fit(record, StoredModel(record, saved.values))
    direct, reference = _build_direct_model(model, record), read_reference_values(saved.values)
    if change := describe_model_change(record, direct, reference):
        raise InputError(
            f"This is not the model that {path} calibrated ({record.model_description}): {change}. "
            "Pass the original, or calibrate this one."
        )
    return Fit(record, direct, reference)


def _build_direct_model(model: Any, record: Record) -> DirectModel:
    measurements = record.get_measurements()
    call = build_transformed_call(model, measurements, [*record.parameter_names, *record.fixed_values])
    direct = DirectModel(call, record.parameter_names, record.fixed_values, measurements.points)
    direct.probe_function(
        record.theta[select_evenly_spaced(len(record.theta), 16)],
        [replicates.point_indices for replicates in measurements.replicates],
    )
    return direct
