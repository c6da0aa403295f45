"""Selection of a Gaussian process's kernel, lengthscales and nugget by penalised marginal likelihood."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orthocal.emulation.gaussian_process.kernels import (
    KERNEL_NAMES,
    compute_correlation,
    compute_correlation_and_derivative,
)
from orthocal.emulation.gaussian_process.regression import GaussianProcess
from orthocal.utilities.arrays import FloatArray


class _Stage(NamedTuple):
    run_count: int
    kernel_count: int
    max_evaluation_count: int


# Optimisation.
# The likelihood costs O(runs³), so all kernels are compared on a subset and only the best on more runs.
_STAGES = (
    _Stage(run_count=100, kernel_count=4, max_evaluation_count=40),
    _Stage(run_count=350, kernel_count=2, max_evaluation_count=20),
    _Stage(run_count=1000, kernel_count=1, max_evaluation_count=7),
)
# The objective is multimodal, so the start point is the best on a grid of these offsets from the prior mean...
_START_LOG_LENGTHSCALE_OFFSETS = (-1.8, -0.9, 0, 0.9)
# ...and these nuggets, which represent an exact, a rounded and a noisy simulator.
_START_NUGGETS = (1e-8, 1e-4, 3e-2)
# In unit coordinates. Outside this range the process is white noise or a constant along the axis.
_LENGTHSCALE_BOUNDS = (0.01, 100)
# Keeps the correlation matrix positive definite in double precision.
_MIN_NUGGET = 1e-10

# Hyperpriors.
# Weakly informative: two standard deviations are a factor of 20 in a lengthscale.
_LOG_LENGTHSCALE_PRIOR_SD = 1.5
# The penalty per unit of log nugget, which favours a deterministic simulator. Without it, a few runs of an
# oscillating model are fitted as a constant plus noise, whose gradient has almost no variance.
_NUGGET_PENALTY = 0.2

# Thinning of clustered designs.
# The side of a grid cell that retains one run, as a fraction of the spacing of a uniform design.
_THINNING_CELL_FRACTION = 0.2
# Fewer runs cannot discriminate between kernels.
_MIN_THINNED_RUN_COUNT = 20
# A design that retains this fraction of its runs is not clustered.
_MAX_THINNED_FRACTION = 0.8

# Variance inflation.
# Simulators are non-stationary, which leave-one-out residuals average out. The smoother the kernel, the more
# it underestimates the local error. Without these factors on the sd, 95% intervals for the error that the
# emulator causes in θ* had coverage as low as 63% on the test problems.
_SD_INFLATION = {"gaussian": 2.0, "matern92": 1.5, "matern52": 1.25, "matern32": 1.0}
# Uncertain hyperparameters give the errors heavy tails. The sd grows by this multiple of the number of
# lengthscales per degree of freedom...
_HYPERPARAMETER_INFLATION_RATE = 2.5
# ...up to this fraction, so that the intervals of a very small design remain informative.
_MAX_HYPERPARAMETER_INFLATION = 0.5


def train_gaussian_process(points: FloatArray, input_count: int, values: FloatArray) -> GaussianProcess:
    """Return the process with the maximum a posteriori kernel and hyperparameters.

    Args:
        points: (runs, inputs + parameters) in unit coordinates.
        input_count: the number of leading columns of `points` that are inputs.
        values: (runs, columns), centred. The columns share one variance, so larger columns have more weight.
    """
    cell_width = _THINNING_CELL_FRACTION * len(points) ** (-1 / points.shape[1])
    thinned = np.unique(np.floor(points / cell_width), axis=0, return_index=True)[1]
    kernels: Iterable[str] = KERNEL_NAMES
    if _MIN_THINNED_RUN_COUNT <= len(thinned) < _MAX_THINNED_FRACTION * len(points):
        # A sequential design clusters near the posterior mode, and would select a kernel too smooth elsewhere.
        kernels = [_select_process(kernels, points[thinned], input_count, values[thinned]).kernel]
    return _select_process(kernels, points, input_count, values)


def estimate_variance_scale(process: GaussianProcess, values: FloatArray) -> float:
    """Return the factor that converts `valuesᵀ K⁻¹ values` to the process covariance.

    The maximum-likelihood factor is 1 / runs. This one also accounts for the estimated mean and
    hyperparameters, and increases if the leave-one-out residuals exceed their predicted variance.

    Args:
        process: the trained process.
        values: (runs, columns) its centred training values.
    """
    run_count, lengthscale_count = len(process), len(process.lengthscales)
    residuals, variance = process.compute_loo_residuals(values)
    sum_of_squares = float(np.sum((process.inverse_cholesky @ values) ** 2))
    loo_sum_of_squares = float(np.sum(residuals**2 / variance[:, None]))
    loo_ratio = loo_sum_of_squares / sum_of_squares if sum_of_squares else 1.0
    # The mean, the variance and the nugget are estimated in addition to the lengthscales.
    degrees_of_freedom = max(run_count - 3 - lengthscale_count, run_count / 4)
    hyperparameter_inflation = min(
        _MAX_HYPERPARAMETER_INFLATION,
        _HYPERPARAMETER_INFLATION_RATE * max(lengthscale_count, 2) / degrees_of_freedom,
    )
    sd_inflation = _SD_INFLATION[process.kernel] * (1 + hyperparameter_inflation)
    return sd_inflation**2 * max(1.0, loo_ratio) / degrees_of_freedom


class _Optimum(NamedTuple):
    objective: float
    log_hyperparameters: FloatArray
    kernel: str


def _select_process(
    kernels: Iterable[str], points: FloatArray, input_count: int, values: FloatArray
) -> GaussianProcess:
    """Optimise each kernel by successive halving on growing random subsets of the runs, and return the best."""
    order = np.random.default_rng(0).permutation(len(points))
    values = values / (np.abs(values).max(initial=0) or 1)
    candidates: list[tuple[str, FloatArray | None]] = [(kernel, None) for kernel in kernels]
    for stage in _STAGES:
        rows = order[: stage.run_count]
        optima = [
            _Objective(kernel, points[rows], input_count, values[rows]).find_minimum(
                start, stage.max_evaluation_count
            )
            for kernel, start in candidates[: stage.kernel_count]
        ]
        optima.sort(key=lambda optimum: optimum.objective)
        candidates = [(optimum.kernel, optimum.log_hyperparameters) for optimum in optima]
        if stage.run_count >= len(points):
            break
    best = optima[0]
    return GaussianProcess(
        training_points=points,
        input_count=input_count,
        kernel=best.kernel,
        lengthscales=np.exp(best.log_hyperparameters[:-1]),
        nugget=float(np.exp(best.log_hyperparameters[-1])),
    )


@dataclass(frozen=True)
class _Objective:
    """The negative log posterior of the hyperparameters, with the process variance profiled out.

    `log_hyperparameters` holds the log lengthscales followed by the log nugget.
    """

    kernel: str
    points: FloatArray
    input_count: int
    values: FloatArray

    @property
    def _prior_log_lengthscale(self) -> float:
        """The prior mean: the logarithm of half the unit cube's diagonal."""
        return float(np.log(0.5 * np.sqrt(self.points.shape[1])))

    @property
    def _column_blocks(self) -> list[slice]:
        """The columns of each factor of the separable kernel: the parameters, then any inputs."""
        return [slice(self.input_count, None)] + ([slice(self.input_count)] if self.input_count else [])

    def find_minimum(self, start: FloatArray | None, max_evaluation_count: int) -> _Optimum:
        from scipy.optimize import minimize

        run_count, dimension_count = self.points.shape
        if start is None:
            grid = [
                np.array([self._prior_log_lengthscale + offset] * dimension_count + [np.log(nugget)])
                for offset in _START_LOG_LENGTHSCALE_OFFSETS
                for nugget in _START_NUGGETS
            ]
            start = min(grid, key=self._compute_value)
        bounds = [tuple(map(np.log, _LENGTHSCALE_BOUNDS))] * dimension_count + [(np.log(_MIN_NUGGET), 0)]
        options = {
            "maxfun": max_evaluation_count,
            "maxls": 5,
            "ftol": 0.01 / run_count,
            "gtol": 0.1 / run_count,
        }

        # The first step of L-BFGS-B is the full gradient, so the objective is scaled to about unit curvature.
        def compute_scaled_objective(log_hyperparameters: FloatArray) -> tuple[float, FloatArray]:
            value, gradient = self._compute_value_and_gradient(log_hyperparameters)
            return value / run_count, gradient / run_count

        result = minimize(
            compute_scaled_objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return _Optimum(float(result.fun), result.x, self.kernel)

    def _compute_value(self, log_hyperparameters: FloatArray) -> float:
        scaled = self.points / np.exp(log_hyperparameters[:-1])
        factors = [
            compute_correlation(self.kernel, scaled[:, block], scaled[:, block])
            for block in self._column_blocks
        ]
        correlation = factors[0] * factors[1] if self.input_count else factors[0]
        return self._factorise_correlation(correlation, log_hyperparameters)[0]

    def _compute_value_and_gradient(self, log_hyperparameters: FloatArray) -> tuple[float, FloatArray]:
        from scipy.linalg import blas, lapack

        log_lengthscales, log_nugget = log_hyperparameters[:-1], log_hyperparameters[-1]
        scaled = self.points / np.exp(log_lengthscales)
        correlation, derivatives = self._compute_correlation_and_derivatives(scaled)
        value, cholesky_factor, weights = self._factorise_correlation(correlation, log_hyperparameters)
        # K⁻¹ − w wᵀ, which is twice the objective's derivative with respect to K. Only one triangle is filled.
        inverse = lapack.dpotri(cholesky_factor, lower=1, overwrite_c=1)[0]
        adjoint = blas.dsyrk(-1.0, weights, beta=1.0, c=inverse, lower=1, overwrite_c=1).T
        gradient = np.empty_like(log_hyperparameters)
        gradient[-1] = 0.5 * np.trace(adjoint) * np.exp(log_nugget) + _NUGGET_PENALTY
        np.fill_diagonal(adjoint, 0)
        for block, derivative in zip(self._column_blocks, derivatives, strict=True):
            derivative *= adjoint
            columns = scaled[:, block]
            # Σᵢⱼ derivativeᵢⱼ (xᵢ − xⱼ)² for each column x, without forming the differences.
            square_terms = (derivative.sum(0) + derivative.sum(1)) @ columns**2
            cross_terms = np.sum(columns * (derivative @ columns), axis=0)
            gradient[:-1][block] = -2 * (square_terms - 2 * cross_terms)
        gradient[:-1] += (log_lengthscales - self._prior_log_lengthscale) / _LOG_LENGTHSCALE_PRIOR_SD**2
        return value, gradient

    def _compute_correlation_and_derivatives(self, scaled: FloatArray) -> tuple[FloatArray, list[FloatArray]]:
        """Return the correlation matrix, and its derivative in the squared distance of each column block."""
        (correlation, derivative), *input_factors = (
            compute_correlation_and_derivative(self.kernel, scaled[:, block], scaled[:, block])
            for block in self._column_blocks
        )
        if not input_factors:
            return correlation, [derivative]
        input_correlation, input_derivative = input_factors[0]
        return correlation * input_correlation, [
            derivative * input_correlation,
            input_derivative * correlation,
        ]

    def _factorise_correlation(
        self, correlation: FloatArray, log_hyperparameters: FloatArray
    ) -> tuple[float, FloatArray, FloatArray]:
        """Return the objective, the Cholesky factor, and K⁻¹ values / profiled sd. Overwrites `correlation`."""
        from scipy.linalg import cho_solve, cholesky

        log_lengthscales, log_nugget = log_hyperparameters[:-1], log_hyperparameters[-1]
        run_count = len(correlation)
        correlation[np.diag_indices(run_count)] += np.exp(log_nugget)
        cholesky_factor = cholesky(correlation.T, lower=True, overwrite_a=True, check_finite=False)
        weights = cho_solve((cholesky_factor, True), self.values, check_finite=False)
        variance = max(float(np.sum(weights * self.values)) / run_count, 1e-300)
        z_scores = (log_lengthscales - self._prior_log_lengthscale) / _LOG_LENGTHSCALE_PRIOR_SD
        penalty = 0.5 * np.sum(z_scores**2) + _NUGGET_PENALTY * log_nugget
        value = 0.5 * run_count * np.log(variance) + np.log(np.diag(cholesky_factor)).sum() + penalty
        return float(value), cholesky_factor, weights / np.sqrt(variance)
