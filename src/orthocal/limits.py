"""Limits on problem size, beyond which a fit would need many gigabytes or hours."""

from orthocal.bias.specification import Bias
from orthocal.data.measurements import Measurements
from orthocal.errors import InputError

MAX_VALUE_COUNT = 5_000_000  # rows × outputs
MAX_GRADIENT_COUNT = 30_000_000  # rows × outputs × parameters
MAX_LOW_RANK_VALUE_COUNT = 1_000_000
MAX_BIAS_INPUT_COUNT = 20
# Expectation propagation needs more iterations as rows grow.
MAX_CENSORED_VALUE_COUNT = 150_000

# Each output's factorisation is quadratic in its inducing points: one per distinct input, up to these counts.
_MAX_FACTOR_ENTRIES = 10_000_000
_SERIES_INDUCING_POINT_COUNT = 200
_INDUCING_POINT_COUNT = 600

_ROW_LIMIT_REMEDY = "Average neighbouring rows, or fit a sample of them."


def require_within_limits(measurements: Measurements, parameter_count: int, bias: Bias) -> None:
    """Raise `InputError` if the problem is too large, before any expensive computation."""
    output_count = len(measurements.outputs)
    value_count = len(measurements.x) * output_count
    size_description = _describe_size(measurements)
    if value_count > MAX_VALUE_COUNT:
        raise InputError(
            f"y has {size_description}, and the limit is {MAX_VALUE_COUNT:,} values. {_ROW_LIMIT_REMEDY}"
        )
    if value_count * parameter_count > MAX_GRADIENT_COUNT:
        raise InputError(
            f"y has {size_description}, and with {parameter_count} parameters the limit is "
            f"{MAX_GRADIENT_COUNT // parameter_count:,} "
            f"values. {_ROW_LIMIT_REMEDY} Holding parameters fixed also raises the limit."
        )
    if measurements.has_censored_rows and value_count > MAX_CENSORED_VALUE_COUNT:
        raise InputError(
            f"y has {size_description}, and the limit with censored rows is {MAX_CENSORED_VALUE_COUNT:,} values. "
            "Fit a sample of the rows."
        )
    if bias.has_process:
        _require_bias_within_limits(measurements, bias)


def _describe_size(measurements: Measurements) -> str:
    output_count = len(measurements.outputs)
    return f"{len(measurements.x):,} rows" + (f" of {output_count} outputs" if output_count > 1 else "")


def _require_bias_within_limits(measurements: Measurements, bias: Bias) -> None:
    space = measurements.input_space
    value_count = len(measurements.x) * len(measurements.outputs)
    size_description = _describe_size(measurements)
    varying = zip(space.names, (measurements.x != measurements.x[0]).any(axis=0), strict=True)
    inputs = [name for name, varies in varying if varies and name not in space.drivers]
    if len(inputs) > MAX_BIAS_INPUT_COUNT:
        raise InputError(
            f"x has {len(inputs)} inputs, and a bias can vary over {MAX_BIAS_INPUT_COUNT}. Name the less important "
            "ones in drivers, so that only the model sees them, or use bias='none'."
        )
    is_series = bias.kernel != "gaussian" and sum(name not in space.labels for name in inputs) <= 1
    if not is_series and value_count > MAX_LOW_RANK_VALUE_COUNT:
        raise InputError(
            f"y has {size_description}, and the limit for a bias with several numeric inputs or a Gaussian kernel is "
            f"{MAX_LOW_RANK_VALUE_COUNT:,} values. {_ROW_LIMIT_REMEDY}"
        )
    point_count = _SERIES_INDUCING_POINT_COUNT if is_series else _INDUCING_POINT_COUNT
    if (
        sum(min(len(replicates.point_indices), point_count) ** 2 for replicates in measurements.replicates)
        > _MAX_FACTOR_ENTRIES
    ):
        raise InputError(
            f"y has {size_description}, and the limit is about {_MAX_FACTOR_ENTRIES // point_count**2} outputs "
            "that long, since each has a separate bias. If they are one quantity at several locations or "
            "times, make that an input."
        )
