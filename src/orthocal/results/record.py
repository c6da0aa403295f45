"""The result of a calibration as plain data: all that summaries, predictions and saved files need."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from orthocal import __version__
from orthocal.bias.draws import BiasDraws
from orthocal.bias.kernels import Kernel
from orthocal.bias.posterior.base import FittedBias
from orthocal.bias.posterior.selection import restore_bias
from orthocal.bias.specification import BiasKind
from orthocal.data.inputs import InputSpace
from orthocal.data.measurements import Measurements, Output
from orthocal.emulation.record import Emulation
from orthocal.models.base import FailureCounter
from orthocal.parameters.transform import ParameterTransform
from orthocal.sampling.convergence import Diagnostic
from orthocal.utilities.arrays import FloatArray, IntArray

# The probabilities at which each prior's quantiles are stored.
PRIOR_PROBABILITIES = (np.arange(1000) + 0.5) / 1000


@dataclass(frozen=True)
class FitWarning:
    """A problem that needs the user's decision. `message` states the cause and the remedy."""

    code: str
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Parameter:
    """One calibrated parameter, in physical units."""

    name: str
    prior_description: str
    prior_quantiles: FloatArray  # at PRIOR_PROBABILITIES
    least_squares: float
    bound_probabilities: tuple[float, float]  # of lying on the lower and on the upper bound


@dataclass(frozen=True)
class OutputRecord:
    """One output. The fitted values are for each row of x, at a central θ; NaN where not measured.

    The fitted values and the bias are on the scale of the output's transform.
    """

    measured: Output
    loss_weight: float  # in the loss
    fitted_model: FloatArray
    fitted_bias: FloatArray
    bias: BiasDraws
    noise_prior_description: str = ""  # if the user gave a prior on the noise sd

    @property
    def name(self) -> str:
        """The output's name in `y`."""
        return self.measured.name

    def compute_user_fit(self) -> FloatArray:
        """Return each row's `fitted_model` plus `fitted_bias`, in the user's units."""
        return self.measured.transform.to_user_units(self.fitted_model + self.fitted_bias)

    def compute_user_residuals(self) -> FloatArray:
        """Return each row's measurement minus `fitted_model`, in the user's units."""
        return self.measured.user_values - self.measured.transform.to_user_units(self.fitted_model)


@dataclass(frozen=True)
class ThinnedDraws:
    """The draws whose bias is stored. They are an even thinning of the chains."""

    draw_indices: IntArray  # into the flattened (chain, draw)
    sweep_indices: IntArray  # draws of one sweep share their lengthscales and their ratio of bias to noise
    unclipped_points: FloatArray  # θ in standardised coordinates, before clipping to the bounds
    model_error: FloatArray  # an emulator's standardised errors
    # A projected bias is the stored process minus the model's gradient times this change in standardised θ.
    # Other biases have no columns.
    tangent_shifts: FloatArray


@dataclass(frozen=True)
class Numerics:
    """The numerical settings that the fit selected, and their measured accuracy."""

    node_count: int  # of the loss, for each output
    node_shift: float  # how far θ moves on far more nodes, in posterior sds
    is_resolved: bool  # whether the inducing points resolve the bias
    has_surrogate: bool
    finite_difference_steps: FloatArray  # of the differences in θ, in standardised coordinates
    gradient_error: FloatArray  # relative, for each parameter
    gradient_gram: FloatArray  # (parameters, parameters) at a central θ, in standardised coordinates
    modes: FloatArray  # (modes, parameters) in physical units: candidates from the mode search
    is_stochastic: bool
    failures: FailureCounter


@dataclass(frozen=True)
class Record:
    """A whole calibration."""

    model_description: str  # in words
    formulas: dict[str, str]  # by output, if the model is a formula
    input_space: InputSpace
    x: FloatArray
    outputs: tuple[OutputRecord, ...]
    parameters: tuple[Parameter, ...]
    fixed_values: dict[str, float]
    transform: ParameterTransform
    bias_kind: BiasKind
    kernel: Kernel
    loss_description: str  # what θ means under an orthogonal bias, in words
    loss_order: int
    loss_nodes: FloatArray  # with `loss_weights`, a quadrature of μ; empty for over="data"
    loss_weights: FloatArray
    draws: dict[str, FloatArray]  # (chain, draw): the parameters, and each inferred noise sd
    hyperparameters: dict[str, FloatArray]  # (chain, draw): the bias's inferred sds and lengthscales
    diagnostics: dict[str, Diagnostic]  # for every name in both
    thinned_draws: ThinnedDraws
    numerics: Numerics
    seed: int
    warnings: tuple[FitWarning, ...] = ()
    emulation: Emulation | None = None
    version: str = __version__  # of the orthocal that made the fit
    # The lower and upper corner of each cell of μ, (2 × cells, inputs), which `loss_nodes` do not reach.
    loss_corners: FloatArray | None = field(kw_only=True)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The calibrated parameters."""
        return self.transform.names

    @property
    def theta(self) -> FloatArray:
        """Every draw of the parameters, (chain × draw, parameters)."""
        return np.column_stack([self.draws[name].ravel() for name in self.parameter_names])

    @property
    def is_converged(self) -> bool:
        """Whether the sampler reached every target."""
        return all(diagnostic.is_met for diagnostic in self.diagnostics.values())

    @cached_property
    def _measurements(self) -> Measurements:
        return Measurements(self.input_space, self.x, tuple(output.measured for output in self.outputs))

    def get_measurements(self) -> Measurements:
        """Return the measurements. One instance per record, because finding the distinct rows sorts `x`."""
        return self._measurements

    def restore_bias(self, output_index: int, measurements: Measurements) -> FittedBias:
        """Return the posterior of one output's bias, given this record's `measurements`."""
        replicates = measurements.replicates[output_index]
        draws = self.outputs[output_index].bias
        return restore_bias(
            self.kernel, draws, measurements.points[replicates.point_indices], replicates.precision
        )

    def get_draw_key(self, quantity: str, output: str) -> str:
        """Return the key in `draws` or `hyperparameters` of the "noise_sd" or "bias_sd" of `output`."""
        return format_draw_key(quantity, [output] if len(self.outputs) > 1 else [])


def format_draw_key(quantity: str, qualifiers: list[str]) -> str:
    """Return `quantity`, followed by any `qualifiers` (output and input names) in brackets."""
    return f"{quantity}[{', '.join(qualifiers)}]" if qualifiers else quantity
