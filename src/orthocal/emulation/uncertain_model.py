"""An emulated model that supplies its error moments to the likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from orthocal.emulation.emulators.predictor import ErrorFactor, Predictor
from orthocal.emulation.error_covariance import FullErrorCovariance, SplitErrorCovariance
from orthocal.emulation.model import EmulatedModel
from orthocal.emulation.record import ErrorBasis
from orthocal.emulation.shepard_interpolation import interpolate_if_expensive
from orthocal.emulation.space_filling import sample_space_filling_design
from orthocal.loss.quadrature import QuadratureRule
from orthocal.models.base import BatchFunction, ErrorMoments, ModelError
from orthocal.utilities.arrays import FloatArray, select_evenly_spaced, split_into_batches, sum_squares
from orthocal.utilities.linear_algebra import compute_covariance_factor

_MomentFunction = Callable[[FloatArray, FloatArray], ErrorMoments]

# The number of anchors drawn from the pilot estimate, and again from the whole range of the runs.
_ANCHOR_COUNT = 64
# Applied to both θ and a competing minimum, which must therefore be lower by two sds of the difference in loss.
_LOSS_ERROR_MULTIPLIER = 2**0.5


@dataclass(frozen=True)
class PilotEstimate:
    """A preliminary fit, which determines where and how accurately the emulator's variance is needed."""

    theta: FloatArray  # (draws, free parameters), in physical coordinates
    noise_sd: FloatArray  # (outputs,) of each output's most precise replicate mean


class UncertainModel(EmulatedModel):
    """An emulator's mean together with its error covariance.

    Args:
        mean_model: the emulator's mean.
        measured_points: each output's distinct measured inputs.
        pilot_estimate: determines the directions of error that are retained.
        use_expected_loss: whether θ minimises the expected loss instead of the real simulator's loss.
    """

    def __init__(
        self,
        mean_model: EmulatedModel,
        measured_points: Sequence[FloatArray],
        pilot_estimate: PilotEstimate,
        *,
        use_expected_loss: bool,
    ) -> None:
        super().__init__(
            mean_model.emulator, mean_model.input_space, mean_model.free_names, mean_model.fixed_values
        )
        self._use_expected_loss = use_expected_loss
        self._anchors = self._select_anchors(pilot_estimate)
        predictors = self.bind_predictors(measured_points)
        directions = [
            predictor.select_error_directions(self._anchors, float(noise_sd))
            for predictor, noise_sd in zip(predictors, pilot_estimate.noise_sd, strict=True)
        ]
        error_factors = [
            predictor.build_error_factor(output_directions)
            for predictor, output_directions in zip(predictors, directions, strict=True)
        ]
        core_functions = self._interpolate_expensive_functions(
            [(factor.compute_core, factor.flop_count if factor.rank else 0) for factor in error_factors]
        )
        self._covariances = [
            self._build_covariance(
                replace(error_factor, compute_core=compute_core), predictor, float(noise_sd)
            )
            for error_factor, compute_core, predictor, noise_sd in zip(
                error_factors, core_functions, predictors, pilot_estimate.noise_sd, strict=True
            )
        ]
        self.error_bases = tuple(
            ErrorBasis(self.to_unit_inputs(points), output_directions, covariance.reference_theta)
            for points, output_directions, covariance in zip(
                measured_points, directions, self._covariances, strict=True
            )
        )

    def _build_covariance(
        self, error_factor: ErrorFactor, predictor: Predictor, noise_sd: float
    ) -> FullErrorCovariance:
        """The expected loss uses Plumlee's full covariance. So does a low rank, which lies along the gradient."""
        if self._use_expected_loss or error_factor.rank <= len(self.parameter_columns):
            return FullErrorCovariance(error_factor)
        return SplitErrorCovariance(
            error_factor,
            predictor,
            free_indices=self.parameter_columns,
            pilot_theta=self._anchors[:-_ANCHOR_COUNT],
            noise_sd=noise_sd,
        )

    def to_prediction_latents(self, theta: FloatArray, latents: FloatArray) -> FloatArray:
        """Convert the `latents` (draws, latents) of `ErrorMoments.error_factors` to those of `sample_predictions`."""
        unit_theta, ends = (
            self.to_unit_parameters(theta),
            np.cumsum([covariance.latent_count for covariance in self._covariances]),
        )
        converted = []
        for covariance, output_latents in zip(self._covariances, np.hsplit(latents, ends[:-1]), strict=True):
            batches = split_into_batches(len(unit_theta), len(covariance.basis) ** 2)
            converted.append(
                np.vstack(
                    [
                        covariance.to_prediction_latents(unit_theta[batch], output_latents[batch])
                        for batch in batches
                    ]
                )
            )
        return np.hstack(converted)

    def build_error_model(
        self, rules: Sequence[QuadratureRule], estimate_reality: Callable[[], FloatArray] | None
    ) -> ModelError:
        bases = [covariance.basis for covariance in self._covariances]
        if not rules or estimate_reality is None:
            return ModelError(
                bases,
                lambda theta, node_values: ErrorMoments(
                    self._compute_error_factors(self.to_unit_parameters(theta))
                ),
            )
        return ModelError(
            bases,
            self._bind_expected_loss_moments(rules)
            if self._use_expected_loss
            else self._bind_simulator_loss_moments(rules, estimate_reality()),
        )

    def compute_interpolation_error(
        self, rules: Sequence[QuadratureRule], theta: FloatArray, estimate_bias: Callable[[], FloatArray]
    ) -> FloatArray | None:
        """Return a factor (any, free parameters) of the covariance of ∫ ∇f bias dμ due to grid interpolation.

        `theta` is (1, free parameters), and `estimate_bias` returns the bias at the nodes of all `rules`.
        Return None, without calling it, if no node is interpolated.
        """
        predictors, ends = (
            self.bind_predictors([rule.points for rule in rules]),
            np.cumsum([len(rule.sites) for rule in rules]),
        )
        if not any(predictor.has_interpolation_error for predictor in predictors):
            return None
        parts = zip(predictors, rules, np.split(estimate_bias(), ends[:-1]), strict=True)
        errors = [
            predictor.compute_interpolation_error(
                self.to_unit_parameters(theta), _apply_rule_transposed(rule, output_bias)
            )
            for predictor, rule, output_bias in parts
        ]
        return np.asarray(np.vstack(errors)[:, self.parameter_columns] * self.compute_unit_derivatives(theta))

    def _bind_expected_loss_moments(self, rules: Sequence[QuadratureRule]) -> _MomentFunction:
        """The loss gains ∫ v_f dμ, so the constraint is ∫ ∇m_f z dμ = ½ ∫ ∇v_f dμ."""

        def bind_total_variance(predictor: Predictor, rule: QuadratureRule) -> tuple[BatchFunction, float]:
            weights = rule.weight_factor**2 if rule.basis is None else rule.basis.precision
            # This term defines θ, so its cost is discounted to delay the switch to interpolation.
            return (
                lambda unit_theta: predictor.compute_total_variance(unit_theta, weights)
            ), predictor.flop_count * predictor.functional_count / 20

        variance_functions = self._interpolate_expensive_functions(
            list(
                map(
                    bind_total_variance,
                    self.bind_predictors([rule.points for rule in rules]),
                    rules,
                    strict=True,
                )
            )
        )

        def compute_moments(theta: FloatArray, node_values: FloatArray) -> ErrorMoments:
            unit_theta = self.to_unit_parameters(theta)
            variance = np.sum(
                [compute_variance(unit_theta) for compute_variance in variance_functions], axis=0
            )
            target = 0.5 * variance[:, 1:][:, self.parameter_columns] * self.compute_unit_derivatives(theta)
            return ErrorMoments(
                self._compute_error_factors(unit_theta), constraint_target=target, extra_loss=variance[:, 0]
            )

        return compute_moments

    def _bind_simulator_loss_moments(
        self, rules: Sequence[QuadratureRule], reality: FloatArray
    ) -> _MomentFunction:
        """The constraint gains the variance ∫∫ ẑ Cov(∇f, ∇f) ẑ dμ dμ, with ẑ the bias that each θ implies."""
        ends = np.cumsum([len(rule.sites) for rule in rules])[:-1]
        predictors = self.bind_predictors([rule.points for rule in rules])
        moment_count = 1 + len(self.emulator.parameter_axes)
        normalised_covariances = self._interpolate_expensive_functions(
            [
                (
                    partial(_compute_covariance_along_bias, predictor, rule, output_reality),
                    predictor.flop_count * moment_count,
                )
                for predictor, rule, output_reality in zip(
                    predictors, rules, np.split(reality, ends), strict=True
                )
            ]
        )
        gradient_indices = np.add(self.parameter_columns, 1)

        def compute_moments(theta: FloatArray, node_values: FloatArray) -> ErrorMoments:
            unit_theta = self.to_unit_parameters(theta)
            # The bias's norm varies quickly with θ, so only the normalised covariance is interpolated.
            covariance = np.zeros((len(theta), moment_count, moment_count))
            for bias, compute_normalised in zip(
                np.hsplit(reality - node_values, ends), normalised_covariances, strict=True
            ):
                covariance += sum_squares(bias)[:, None, None] * compute_normalised(unit_theta)
            constraint_error_factor = (
                compute_covariance_factor(covariance[:, gradient_indices][:, :, gradient_indices])
                * self.compute_unit_derivatives(theta)[:, :, None]
            )
            # An error e in the model moves the loss by about −2 ∫ ẑ e dμ.
            loss_error_bound = 2 * _LOSS_ERROR_MULTIPLIER * np.sqrt(np.maximum(covariance[:, 0, 0], 0))
            return ErrorMoments(
                self._compute_error_factors(unit_theta),
                constraint_error_factor=constraint_error_factor,
                loss_error_bound=loss_error_bound,
            )

        return compute_moments

    def _select_anchors(self, pilot_estimate: PilotEstimate) -> FloatArray:
        """Return interpolation anchors in unit coordinates: pilot draws, then a space-filling design."""
        pilot_anchors = np.unique(
            self.to_unit_parameters(
                pilot_estimate.theta[select_evenly_spaced(len(pilot_estimate.theta), _ANCHOR_COUNT)]
            ),
            axis=0,
        )
        space_filling_anchors = np.tile(pilot_anchors[0], (_ANCHOR_COUNT, 1))
        space_filling_anchors[:, self.parameter_columns] = sample_space_filling_design(
            _ANCHOR_COUNT, len(self.parameter_columns), np.random.default_rng(0), max_design_count=1
        )
        return np.vstack([pilot_anchors, space_filling_anchors])

    def _interpolate_expensive_functions(
        self, functions: Sequence[tuple[BatchFunction, float]]
    ) -> list[BatchFunction]:
        """`functions` holds one function and its flop count for each output."""
        processes = [output.process for output in self.emulator.outputs.values()]
        return [
            interpolate_if_expensive(
                function, cost * len(functions), self._anchors, process.lengthscales[process.input_count :]
            )
            for (function, cost), process in zip(functions, processes, strict=True)
        ]

    def _compute_error_factors(self, unit_theta: FloatArray) -> list[FloatArray]:
        return [
            covariance.compute_factor(unit_theta)
            if covariance.latent_count
            else np.empty((len(unit_theta), 0, 0))
            for covariance in self._covariances
        ]


def _compute_covariance_along_bias(
    predictor: Predictor, rule: QuadratureRule, reality: FloatArray, unit_theta: FloatArray
) -> FloatArray:
    """Return the covariance of one output's ∫ ẑ f dμ and ∫ ẑ ∇f dμ, with ẑ normalised."""
    bias = reality - rule.apply_rule(predictor.compute_mean(unit_theta))
    bias /= np.sqrt(sum_squares(bias) + 1e-300)[:, None]
    return predictor.compute_functional_covariance(unit_theta, _apply_rule_transposed(rule, bias))


def _apply_rule_transposed(rule: QuadratureRule, functionals: FloatArray) -> FloatArray:
    """Apply the transpose of `rule.apply_rule`, which gives functionals of the values at `rule.points`."""
    functionals = rule.apply_weights_transposed(functionals)
    if rule.basis is not None and rule.basis.interpolation_weights is not None:
        functionals = (
            rule.basis.interpolate_coefficients(functionals @ rule.basis.noise_covariance)
            * rule.basis.precision
        )
    return functionals if rule.stencil is None else np.asarray(functionals @ rule.stencil)
