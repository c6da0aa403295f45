"""The current saved format: for each class, the stored key of each field.

The keys are the format, so they change only with `FORMAT_VERSION` and a migration. To rename a field, change only the
quoted field name here: `_map_keys("sd")` becomes `_map_keys(sd="standard_deviation")`.
"""

from dataclasses import dataclass

from orthocal.bias.draws import BiasDraws, ReducedBasisState
from orthocal.bias.kernels import Kernel, Sites
from orthocal.data.inputs import InputSpace
from orthocal.data.measurements import Output
from orthocal.emulation.axes import Axis
from orthocal.emulation.emulators.cross_validation import CrossValidation
from orthocal.emulation.emulators.curves import CurveEmulator
from orthocal.emulation.emulators.multi_output import Emulator
from orthocal.emulation.emulators.scattered import ScatteredEmulator
from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.emulation.record import BudgetUsage, Emulation, ErrorBasis, FailedRun
from orthocal.execution.journal.status import JournalStatus
from orthocal.models.base import FailureCounter
from orthocal.noise.autocorrelation import Autocorrelation
from orthocal.noise.censoring import Censoring
from orthocal.noise.gaussian import InferredNoise, KnownNoise, RelativeNoise, SignalNoise
from orthocal.noise.outliers import Outliers
from orthocal.noise.specification import Noise
from orthocal.parameters.transform import ParameterTransform
from orthocal.results.record import (
    FitWarning,
    Numerics,
    OutputRecord,
    Parameter,
    Record,
    ThinnedDraws,
)
from orthocal.results.stored_model import StoredValues, ValueTable
from orthocal.sampling.convergence import Diagnostic
from orthocal.storage.packing import Schema

FORMAT_VERSION = 5


@dataclass(frozen=True)
class SavedFit:
    """The contents of a file. A formula or an emulator is rebuilt from `record`, and has no `values`."""

    record: Record
    values: StoredValues | None


def _map_keys(*same_names: str, **field_by_key: str) -> dict[str, str]:
    """Return a map from stored key to field. `same_names` are keys that equal their field's name."""
    return {name: name for name in same_names} | field_by_key


_NOISE_KEYS = ("scale_factors", "specification", "outliers", "autocorrelation", "censoring")

SCHEMA: Schema = {
    SavedFit: _map_keys("record", model_values="values"),
    Record: _map_keys(
        "formulas",
        "outputs",
        "parameters",
        "kernel",
        "loss_order",
        "diagnostics",
        "numerics",
        "seed",
        "warnings",
        "emulation",
        "model_description",
        "input_space",
        "bias_kind",
        "loss_description",
        "thinned_draws",
        inputs="x",
        fixed_parameters="fixed_values",
        parameter_transform="transform",
        quadrature_cell_corners="loss_corners",
        quadrature_nodes="loss_nodes",
        quadrature_weights="loss_weights",
        posterior_draws="draws",
        hyperparameter_draws="hyperparameters",
        library_version="version",
    ),
    InputSpace: _map_keys(
        "names", "drivers", "dtypes", "units", "is_series", "row_index", "container_type", categories="labels"
    ),
    Parameter: _map_keys(
        "name",
        "prior_quantiles",
        "prior_description",
        "bound_probabilities",
        least_squares_estimate="least_squares",
    ),
    ParameterTransform: _map_keys("names", "is_log", "scale", "support", location="centre"),
    Kernel: _map_keys("family", "is_categorical", input_indices="columns"),
    Diagnostic: _map_keys("ess", "rhat", "target_ess", "max_rhat"),
    ThinnedDraws: _map_keys(
        "draw_indices",
        "sweep_indices",
        "tangent_shifts",
        unclipped_theta="unclipped_points",
        emulator_errors="model_error",
    ),
    Numerics: _map_keys(
        "has_surrogate",
        "gradient_gram",
        "modes",
        "failures",
        "finite_difference_steps",
        "is_stochastic",
        gradient_accuracy="gradient_error",
        quadrature_node_count="node_count",
        quadrature_shift="node_shift",
        is_bias_resolved="is_resolved",
    ),
    FailureCounter: _map_keys("evaluation_count", "failure_count", "example_message"),
    FitWarning: _map_keys("code", "message"),
    OutputRecord: _map_keys(
        "fitted_model",
        "fitted_bias",
        "loss_weight",
        "noise_prior_description",
        measurements="measured",
        bias_draws="bias",
    ),
    Output: _map_keys("name", "values", "noise", "transform", "untransformed_values"),
    InferredNoise: _map_keys(*_NOISE_KEYS),
    KnownNoise: _map_keys(*_NOISE_KEYS, "sd"),
    RelativeNoise: _map_keys(*_NOISE_KEYS, "reference_signal"),
    SignalNoise: _map_keys(*_NOISE_KEYS, "origin", "floor", "slope"),
    Noise: _map_keys("variance", "correlation", "tails", "detection_limits"),
    Censoring: _map_keys("row_indices", "limits", "signs", "site_variances"),
    Outliers: _map_keys("row_indices", "inflation"),
    Autocorrelation: _map_keys("fraction", "length", "positions", "probability"),
    BiasDraws: _map_keys(
        "noise_sd",
        "bias_sd",
        "residuals",
        "constraints",
        "inducing_noise_covariance",
        "inducing_lengthscales",
        "lengthscales",
        "node_values",
        "reduced_basis",
        inducing_points="inducing_indices",
        quadrature_nodes="nodes",
    ),
    Sites: _map_keys("points", "derivative_orders"),
    ReducedBasisState: _map_keys("bin_width", "basis_vectors", "node_functionals"),
    Emulation: _map_keys(
        "emulator",
        "error_bases",
        "notes",
        "journal_status",
        run_count="runs",
        failed_run_count="failed",
        partial_run_count="partial",
        failed_runs="failures",
        run_parameters="theta",
        width_fractions="share",
        budget_usage="spending",
        unfiltered_emulator="whole",
    ),
    FailedRun: _map_keys("reason", parameters="theta"),
    BudgetUsage: _map_keys(max_run_count="budget", run_count="spent", is_converged="is_settled"),
    JournalStatus: _map_keys("accepted_count", "set_aside_count", "was_repeated", "is_random", "version"),
    ErrorBasis: _map_keys("points", "directions", "reference_theta"),
    Emulator: _map_keys("outputs", "input_axes", "parameter_axes"),
    Axis: _map_keys(
        "name", lower_bound="low", upper_bound="high", is_log="is_logarithmic", categories="levels"
    ),
    CurveEmulator: _map_keys(
        "grid",
        "components",
        "weights",
        "score_covariance_factor",
        "missing_patterns",
        "pattern_indices",
        "cross_validation",
        gaussian_process="process",
        mean="mean_curve",
        truncation_covariance_factor="truncation_factor",
    ),
    ScatteredEmulator: _map_keys(
        "weights", "variance", "cross_validation", gaussian_process="process", mean="prior_mean"
    ),
    GaussianProcess: _map_keys(
        "nugget", "training_points", "input_count", "lengthscales", kernel_family="kernel"
    ),
    CrossValidation: _map_keys(
        "coverage", "simulated", "predicted", "predicted_sd", "rmse", relative_rmse="relative_error"
    ),
    StoredValues: _map_keys("theta", "tables", "is_batched", draw_indices="draws"),
    ValueTable: _map_keys("points", "basis_vectors", "coefficients"),
}
