"""The interface of one output's measurement noise."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from orthocal.noise.autocorrelation import Autocorrelation
from orthocal.noise.censoring import Censoring
from orthocal.noise.covariance import AutoregressiveCovariance, DiagonalCovariance, NoiseCovariance
from orthocal.noise.outliers import Outliers
from orthocal.noise.specification import INDEPENDENT_NOISE, Noise
from orthocal.utilities.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class NoiseModel(ABC):
    """Gaussian noise, given its form. The sd in row i is the output's noise sd times `scale_factors[i]`.

    The noise sd itself is a hyperparameter, unless `known_sd` gives it. A subclass defines the variance function.

    Attributes:
        specification: which parts of the form the pilot fit may infer.
        outliers: rows whose independent part is larger, which stands for heavy tails.
        autocorrelation: the part that is correlated between rows, if any.
        censoring: the rows beyond a detection limit, if any.
    """

    scale_factors: FloatArray
    _: KW_ONLY
    specification: Noise = INDEPENDENT_NOISE
    outliers: Outliers = field(default_factory=Outliers.create_empty)
    autocorrelation: Autocorrelation | None = None
    censoring: Censoring | None = None

    # Identifies the model in `orthocal check`, in ArviZ attributes and in journal keys, so it must not change.
    name: ClassVar[str]
    # What to advise if the residuals' size varies in a way that this model does not describe.
    heteroscedasticity_remedy: ClassVar[str]
    # Whether `refit_to_signal` changes the model, so that the pilot fit must be repeated.
    depends_on_signal: ClassVar[bool] = False

    @property
    def known_sd(self) -> float | None:
        """The noise sd if the user gave it, and None if it is inferred."""
        return None

    @cached_property
    def row_sds(self) -> FloatArray:
        """Each row's sd relative to the noise sd, including the inflation of outliers and censored rows."""
        sds = self.scale_factors.copy()
        sds[self.outliers.row_indices] *= self.outliers.inflation
        if self.censoring:
            rows = self.censoring.row_indices
            sds[rows] = np.sqrt(sds[rows] ** 2 + self.censoring.site_variances)
        return sds

    def get_shared_fields(self) -> dict[str, Any]:
        """Return the keyword arguments that carry this form over to another variance function."""
        return {
            "specification": self.specification,
            "outliers": self.outliers,
            "autocorrelation": self.autocorrelation,
            "censoring": self.censoring,
        }

    def compute_precision(self, row_indices: IntArray) -> FloatArray:
        """Return the precision of the measurements in `row_indices`, relative to one over the noise variance."""
        return self.row_sds[row_indices] ** -2.0

    def sort_rows(self, row_indices: IntArray) -> IntArray:
        """Return `row_indices` in the order that `build_covariance` needs."""
        if self.autocorrelation is None:
            return row_indices
        return row_indices[np.argsort(self.autocorrelation.positions[row_indices], kind="stable")]

    def build_covariance(self, row_indices: IntArray) -> NoiseCovariance:
        """Return the covariance of the measurements in `row_indices`, which are ordered as by `sort_rows`."""
        if self.autocorrelation is None:
            return DiagonalCovariance(self.compute_precision(row_indices))
        process_sd = np.sqrt(self.autocorrelation.fraction) * self.scale_factors[row_indices]
        times = self.autocorrelation.positions[row_indices] / self.autocorrelation.length
        return AutoregressiveCovariance(self.row_sds[row_indices] ** 2 - process_sd**2, process_sd, times)

    def refit_to_signal(self, measured: FloatArray, signal: FloatArray) -> Self:
        """Return the model for an estimate of the noise-free `signal`. `measured` is NaN where it is missing."""
        return self

    def predict_scale_factors(
        self, signal: FloatArray, interpolate: Callable[[FloatArray], FloatArray]
    ) -> FloatArray:
        """Return the scale factors at new inputs.

        Args:
            signal: the predicted noise-free value at each input.
            interpolate: carries values for each measured row to the new inputs.
        """
        return interpolate(self.scale_factors)

    def sample_noise(
        self, noise_sd: FloatArray, scale_factors: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Return noise (draws, inputs), given each draw's `noise_sd` and each input's `scale_factors`.

        Each input gets its marginal distribution, without outliers. The inputs are independent, because
        the order and spacing of new measurements is unknown.
        """
        noise = rng.standard_normal((len(noise_sd), len(scale_factors)))
        noise *= noise_sd[:, None]
        noise *= scale_factors
        return noise

    def to_reported_sd(self, noise_sd: FloatArray) -> FloatArray:
        """Convert draws of the noise sd to the quantity that `fit.draws` reports."""
        return noise_sd

    @abstractmethod
    def describe_estimate(self, noise_sd: float) -> str:
        """Return the summary's phrase for noise of this sd, such as "sd 0.2"."""

    @abstractmethod
    def describe_assumption(self, *, is_only_output: bool) -> str:
        """Return the phrase that completes "Measurement errors were normal, with"."""
