"""Initial proposals from the linearised model, in which θ integrates out analytically."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from orthocal.bias.factorisation import CovarianceFactor
from orthocal.posterior.laplace import HyperparameterFit, Linearisation
from orthocal.sampling.block_adaptation import adapt_block_proposal
from orthocal.sampling.mixture import Mixture
from orthocal.sampling.target import HyperparameterSample
from orthocal.sampling.weights import resample_indices
from orthocal.utilities.arrays import FloatArray, compute_qr_factor

# The factorisations of the sampled values hold about this many array elements, which bounds time and memory.
_MAX_FACTOR_SIZE = 4_000_000
# Fewer values misjudge the spread that the hyperparameters add to θ, and more improve the proposal little.
_VALUE_COUNT_RANGE = (8, 32)


@dataclass(frozen=True)
class LinearisedHyperparameterSample(HyperparameterSample):
    """Adds the Gaussian of θ under each value: `means` (values, dimension) and its `covariance_factors`."""

    means: FloatArray
    covariance_factors: FloatArray

    @property
    def factors(self) -> Sequence[CovarianceFactor]:
        """Each output's factorisations."""
        return self.conditioned


def adapt_hyperparameters(
    linearisation: Linearisation, fit: HyperparameterFit, rng: np.random.Generator
) -> LinearisedHyperparameterSample:
    """Fit a proposal to each output's hyperparameters, with the other outputs at their modes in `fit`."""
    outputs = linearisation.posterior.outputs
    value_count = 1
    if any(output.hyperprior.dimension for output in outputs):
        size_per_value = max(1, sum(output.factor_size for output in outputs))
        value_count = int(np.clip(_MAX_FACTOR_SIZE // size_per_value, *_VALUE_COUNT_RANGE))
    proposals: list[Mixture | None] = []
    coordinates = []
    for index, output in enumerate(outputs):
        if output.hyperprior.dimension:
            laplace = Mixture.from_component(fit.modes[index], fit.covariance_factors[index])
            compute_log_density = partial(linearisation.compute_log_hyperposterior, index, fit.factors)
            adapted = adapt_block_proposal(compute_log_density, laplace, rng)
            proposals.append(adapted.proposal)
            coordinates.append(adapted.coordinates[resample_indices(adapted.weights, value_count, rng)])
        else:
            proposals.append(None)
            coordinates.append(np.empty((value_count, 0)))
    factors = [output.compute_factor(values) for output, values in zip(outputs, coordinates, strict=True)]
    gaussians = linearisation.compute_gaussians(factors)
    return LinearisedHyperparameterSample(
        proposals=proposals,
        coordinates=coordinates,
        conditioned=factors,
        log_marginal=gaussians.log_marginal,
        means=gaussians.mean,
        covariance_factors=gaussians.covariance_factor,
    )


def build_mode_mixture(
    sample: LinearisedHyperparameterSample, modes: Sequence[tuple[FloatArray, FloatArray]]
) -> Mixture:
    """Return a component for each (mean, covariance factor) in `modes`.

    The first component takes its covariance from `sample`, which includes the hyperparameters' uncertainty.
    """
    mean = sample.means.mean(axis=0)
    rows = np.concatenate([sample.covariance_factors.mT.reshape(-1, len(mean)), sample.means - mean])
    main_factor = compute_qr_factor(rows / np.sqrt(len(sample.means))).T
    means, factors = zip(*modes, strict=True)
    return Mixture(np.ones(len(means)), np.array(means), np.array([main_factor, *factors[1:]]))
