"""Warnings about a finished fit. docs/reference/warnings.md explains each code."""

from dataclasses import replace

from orthocal.diagnostics.warnings.domain import find_domain_warnings
from orthocal.diagnostics.warnings.numerics import find_convergence_warnings, find_model_warnings
from orthocal.diagnostics.warnings.priors import find_prior_warnings
from orthocal.diagnostics.warnings.residuals import find_residual_warnings
from orthocal.models.base import Model
from orthocal.results.prediction import predict_bands
from orthocal.results.record import FitWarning, OutputRecord, Record
from orthocal.utilities.arrays import FloatArray

# Above this, predicting every row through the emulator is too slow, and the residual checks are skipped.
_MAX_EMULATED_ROWS = 100_000


def find_warnings(
    record: Record, model: Model, unconstrained_lengthscales: FloatArray
) -> tuple[FitWarning, ...]:
    """Return the warnings about a fit, the most serious first.

    `unconstrained_lengthscales` (outputs, inputs) belong to each output's bias without the constraint.
    """
    return (
        *find_convergence_warnings(record),
        *find_model_warnings(record, model),
        *find_prior_warnings(record, model),
        *find_domain_warnings(record),
        *(
            warning
            for output, lengthscales in zip(
                _remove_emulator_error(record, model), unconstrained_lengthscales, strict=False
            )
            for warning in find_residual_warnings(record, output, lengthscales)
        ),
    )


def _remove_emulator_error(record: Record, model: Model) -> tuple[OutputRecord, ...]:
    """Return the outputs with the emulator's error removed from the residuals: the record takes its mean as exact."""
    if not model.has_error_term:
        return record.outputs
    if len(record.x) > _MAX_EMULATED_ROWS:
        return ()
    bands = predict_bands(record, model, None, "reality", draws=64)
    return tuple(
        replace(
            output,
            fitted_bias=output.measured.transform.apply_to(bands[output.name].mean) - output.fitted_model,
        )
        for output in record.outputs
    )
