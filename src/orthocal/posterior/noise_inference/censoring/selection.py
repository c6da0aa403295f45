"""The rows on which the form of the noise is selected when some are censored."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np

from orthocal.data.measurements import Output
from orthocal.posterior.noise_inference.evidence import build_gradient_basis
from orthocal.posterior.noise_inference.output_fit import OutputFit


@dataclass(frozen=True)
class _CensoredOutputFit(OutputFit):
    """A censored row is a draw beyond its limit if the fit is within it, or else omitted."""

    @cached_property
    @override
    def output(self) -> Output:
        output = super().output
        censoring, signal = output.noise.censoring, self.model_values + self.bias
        assert censoring is not None
        draws = censoring.sample_latent_values(signal, self._noise_sd * output.noise.scale_factors)
        is_within = censoring.signs * (signal[censoring.row_indices] - censoring.limits) < 0
        values = output.values.copy()
        values[censoring.row_indices] = np.where(is_within, draws, np.nan)
        return replace(output, values=values, noise=replace(output.noise, censoring=None))


def mask_censored_rows(output: Output) -> Output:
    """Return `output` as if its censored rows had not been measured."""
    values = np.where(output.censoring_signs == 0, output.values, np.nan)
    return replace(output, values=values, noise=replace(output.noise, censoring=None))


def exclude_censored_region(fit: OutputFit) -> OutputFit:
    """Return `fit` with its sample restricted to the rows whose fitted signal is within the limits.

    Selecting rows by their measured value instead would truncate the noise, which resembles a variance function.
    """
    censoring = fit.output.noise.censoring
    if censoring is None:
        return fit
    completed = _CensoredOutputFit(fit.pilot, fit.output_index, fit.sample, fit.model_values, fit.bias)
    rows = fit.sample.row_indices
    is_kept = ~np.isnan(completed.output.values[rows])
    for sign in np.unique(censoring.signs):
        typical_limit = np.median(censoring.limits[censoring.signs == sign])
        is_kept &= sign * ((fit.model_values + fit.bias)[rows] - typical_limit) < 0
    basis = fit.sample.gradient_basis[:, is_kept]
    basis = build_gradient_basis(basis) if basis.any() else basis[:0]
    return replace(completed, sample=replace(fit.sample, row_indices=rows[is_kept], gradient_basis=basis))
