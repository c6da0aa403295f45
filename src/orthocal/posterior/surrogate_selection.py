"""Deciding whether a polynomial surrogate can replace the model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from orthocal.bias.factorisation import CovarianceFactor
from orthocal.posterior.density import Posterior
from orthocal.posterior.laplace import compute_log_posterior
from orthocal.posterior.polynomial_surrogate import PolynomialSurrogate
from orthocal.posterior.polynomials import count_monomials, list_degrees, select_lowest_degree
from orthocal.sampling.importance import PooledSample
from orthocal.sampling.mixture import Mixture
from orthocal.sampling.weights import resample_indices
from orthocal.utilities.arrays import FloatArray, sum_squares

# The half-width of a surrogate's box, in posterior sds.
_BOX_SDS = 8.0

# Limits on the cost of a fit, which takes two model runs for each term.
_MAX_TERM_COUNT = 500
_MAX_DEGREE = 8
_MAX_COEFFICIENT_COUNT = 150_000_000
# A response with more array elements justifies more terms, and a surrogate at every mode.
_COSTLY_RESPONSE_SIZE = 5000

# Validation. Errors are approximately in posterior sds.
_TEST_POINT_COUNT = 16
# The degree increases until the error is below this.
_TOLERANCE = 0.02
# This error is accepted where higher degrees do not reduce it.
_MAX_PLATEAU_ERROR = 0.07
# The largest error that may be attributed to the model's numerical noise.
_MAX_NOISE_ERROR = 0.5
# A surrogate is revalidated if this fraction of the posterior lies beyond its first test points.
_MAX_UNTESTED_MASS = 0.002


def attach_surrogates(
    posterior: Posterior,
    factors: Sequence[CovarianceFactor],
    modes: Mixture,
    bounded_point: FloatArray,
    rng: np.random.Generator,
) -> Posterior:
    """Return `posterior` with a validated surrogate at the best mode and, for a costly model, at every other.

    The first box also includes `bounded_point`, the best fit within the bounds.
    """
    bounds = posterior.parameter_space.bounds
    is_costly = posterior.evaluator.response.memory_size > _COSTLY_RESPONSE_SIZE
    # A box that reaches from the best mode to a distant bounded fit may fail where the mode's own would not.
    first = int(np.array_equal(bounded_point, modes.means[0]))
    for k, included_point in [
        (0, bounded_point),
        *enumerate(modes.means[first:] if is_costly else (), start=first),
    ]:
        mean = modes.means[k]
        if not any(
            surrogate.contains_points(np.clip(mean, *bounds)[None])[0]
            for surrogate in posterior.evaluator.surrogates
        ):
            mode = Mixture(np.ones(1), mean[None], modes.scale_factors[k : k + 1])
            posterior = _attach_surrogate(posterior, factors, mode, included_point, rng)
    return posterior


def _attach_surrogate(
    posterior: Posterior,
    factors: Sequence[CovarianceFactor],
    mode: Mixture,
    bounded_point: FloatArray,
    rng: np.random.Generator,
) -> Posterior:
    bounds = posterior.parameter_space.bounds
    half_width = _BOX_SDS * np.sqrt(sum_squares(mode.scale_factors[0]))
    centres = np.clip([mode.means[0], bounded_point], *bounds)
    half_width += 0.1 * np.ptp(centres, axis=0)  # the bounded fit was found on few nodes
    box = np.clip([centres.min(axis=0) - half_width, centres.max(axis=0) + half_width], *bounds)
    test_points = np.clip(
        mode.inflate_scale(1.3).sample_points(_TEST_POINT_COUNT, rng), *posterior.parameter_space.limits
    )
    validator = _SurrogateValidator(posterior, factors, test_points, mode.scale_factors[0], rng)
    if len(validator.test_points) < _TEST_POINT_COUNT / 2 or not (box[1] > box[0]).all():
        return posterior
    return validator.attach_lowest_degree(box, 0)


def revalidate_surrogates(
    posterior: Posterior,
    factors: Sequence[CovarianceFactor],
    modes: Mixture,
    sample: PooledSample,
    rng: np.random.Generator,
) -> Posterior:
    """Return `posterior` itself, unless a surrogate fails where `sample` lies in the tails of `modes`.

    Such a surrogate gets a higher degree, or is dropped. It could otherwise truncate a tail, or create one.
    """
    surrogates = posterior.evaluator.surrogates
    if not surrogates:
        return posterior
    points, is_in_tail = sample.points, modes.is_in_tail(sample.points)
    # The square root of the density reaches the ends of the tails, where a truncation would be.
    tail_weights = sample.weights * np.exp(np.minimum(sample.log_target.max() - sample.log_target, 20) / 2)
    revised = _replace_surrogates(posterior, ())
    for surrogate in surrogates:
        is_untested = is_in_tail & surrogate.contains_points(
            np.clip(points, *posterior.parameter_space.bounds)
        )
        candidate = _replace_surrogates(posterior, (*revised.evaluator.surrogates, surrogate))
        if sample.weights @ is_untested > _MAX_UNTESTED_MASS:
            test_points = points[resample_indices(tail_weights * is_untested, 2 * _TEST_POINT_COUNT, rng)]
            validator = _SurrogateValidator(revised, factors, test_points, modes.scale_factors[0], rng)
            if len(validator.test_points) and not validator.accepts_error(validator.compute_error(candidate)):
                candidate = validator.attach_lowest_degree(surrogate.box, surrogate.degree + 1)
        revised = candidate
    if revised.evaluator.surrogates == surrogates:
        return posterior
    check = posterior.minimum_check
    return replace(
        revised,
        minimum_check=check
        and check.replace_values(revised.evaluator.evaluate_nodes(check.candidate_points)),
    )


def _replace_surrogates(posterior: Posterior, surrogates: tuple[PolynomialSurrogate, ...]) -> Posterior:
    return replace(posterior, evaluator=replace(posterior.evaluator, surrogates=surrogates))


class _SurrogateValidator:
    """The exact log density at test points, for a surrogate to reproduce. `scale_factor` is the posterior's."""

    def __init__(
        self,
        posterior: Posterior,
        factors: Sequence[CovarianceFactor],
        test_points: FloatArray,
        scale_factor: FloatArray,
        rng: np.random.Generator,
    ) -> None:
        self._posterior, self._factors, self._scale_factor, self._rng = posterior, factors, scale_factor, rng
        exact = compute_log_posterior(posterior, factors, test_points)
        self.test_points, self._exact = test_points[np.isfinite(exact)], exact[np.isfinite(exact)]

    def compute_error(self, candidate: Posterior) -> float:
        """Return the approximate shift in θ, which changes the log density in proportion to distance from the mode."""
        differences = compute_log_posterior(candidate, self._factors, self.test_points) - self._exact
        return float(
            np.sqrt(np.mean((differences / (1 + np.sqrt(2 * (self._exact.max() - self._exact)))) ** 2))
        )

    def accepts_error(self, error: float) -> bool:
        """Return whether `error` is small, or explained by the model's numerical noise."""
        return error < _MAX_PLATEAU_ERROR or (
            error < _MAX_NOISE_ERROR and self._estimate_noise_sd() > error / 3
        )

    def attach_lowest_degree(self, box: FloatArray, min_degree: int) -> Posterior:
        """Return the posterior with the valid surrogate of lowest degree, or unchanged if there is none."""
        candidates = self._fit_candidates(box, min_degree)
        return (
            select_lowest_degree(candidates, _TOLERANCE, accepts_plateau=self.accepts_error)
            or self._posterior
        )

    def _fit_candidates(self, box: FloatArray, min_degree: int) -> Iterator[tuple[Posterior, float]]:
        evaluator, dimension = self._posterior.evaluator, box.shape[1]
        response_size = evaluator.response.memory_size
        # Without a surrogate, each draw differences the model in every parameter.
        max_term_count = min(
            _MAX_TERM_COUNT * (4 if response_size * dimension > _COSTLY_RESPONSE_SIZE else 1),
            _MAX_COEFFICIENT_COUNT // response_size,
        )
        min_degree = max(min_degree, 2 if count_monomials(dimension, 2) <= max_term_count else 1)
        for degree in list_degrees(dimension, min_degree, _MAX_DEGREE, max_term_count):
            surrogate = PolynomialSurrogate(evaluator.response, box, degree, self._rng)
            if not surrogate.is_finite:
                return
            candidate = _replace_surrogates(self._posterior, (*evaluator.surrogates, surrogate))
            yield candidate, self.compute_error(candidate)

    def _estimate_noise_sd(self) -> float:
        """Return the noise sd of the exact log density over a fraction of a posterior sd, as from a loose solver."""
        starts = self.test_points[:6]
        steps = 0.25 * self._rng.standard_normal(starts.shape) @ self._scale_factor.T
        lines = starts + np.arange(-2, 3)[:, None, None] * steps
        values = compute_log_posterior(self._posterior, self._factors, np.vstack(list(lines))).reshape(5, -1)
        values = values[:, np.isfinite(values).all(axis=0)]
        # A fourth difference removes the smooth part, and multiplies the variance of noise by 70.
        return float(np.sqrt(np.mean(np.diff(values, 4, axis=0) ** 2) / 70)) if values.size else 0.0
