"""An emulator's errors as extra columns beside the residuals, at a cost that does not grow with the data."""

from collections.abc import Sequence

import numpy as np

from orthocal.posterior.response import Response, ResponseLayout
from orthocal.utilities.arrays import FloatArray, compute_qr_factor


class ErrorColumns:
    """The errors lie in each output's fixed `error_bases`, which are reduced to the solver's basis once."""

    def __init__(self, response: Response, error_bases: Sequence[FloatArray]) -> None:
        self._layout = response.layout
        output_count = len(error_bases)
        parts = response.reduce_columns(error_bases, include_pure_error=False) if error_bases else []
        self._coefficients = parts[:output_count]
        pairs = zip(parts[output_count::2], parts[output_count + 1 :: 2], strict=True)
        self._residual_qr = [np.linalg.qr(np.hstack(pair).T) for pair in pairs]
        # The approximate number of array elements in the errors of one θ.
        self.memory_size = sum(map(len, error_bases)) * (
            self._layout.coefficients.stop + sum(map(len, error_bases))
        )

    def insert_errors(
        self, columns: FloatArray, error_factors: Sequence[FloatArray]
    ) -> tuple[FloatArray, ResponseLayout]:
        """Insert the errors after the first of `columns`, (batch, columns, layout). Also return the new layout."""
        projection_residuals = [
            _compress_columns(columns[..., part], basis)
            for part, (basis, _) in zip(self._layout.projection_residuals, self._residual_qr, strict=True)
        ]
        layout = ResponseLayout.from_sizes(
            self._layout.coefficients.stop, [part.shape[-1] for part in projection_residuals], 0
        )
        compressed = np.concatenate([columns[..., layout.coefficients], *projection_residuals], axis=-1)
        error_count = sum(factor.shape[1] for factor in error_factors)
        result = np.zeros((len(compressed), compressed.shape[1] + error_count, compressed.shape[2]))
        result[:, 0], result[:, 1 + error_count :] = compressed[:, 0], compressed[:, 1:]
        row, column = 1, 0
        for factor, coefficients, (_, triangular), part in zip(
            error_factors, self._coefficients, self._residual_qr, layout.projection_residuals, strict=True
        ):
            rows = slice(row, row + factor.shape[1])
            result[:, rows, column : column + coefficients.shape[1]] = factor @ coefficients
            result[:, rows, part.start : part.start + len(triangular)] = factor @ triangular.T
            row = rows.stop
            column += coefficients.shape[1]
        return result, layout


def _compress_columns(columns: FloatArray, basis: FloatArray) -> FloatArray:
    """Return the coordinates in the orthonormal `basis`, then the remainder compressed by QR."""
    flat = columns.reshape(-1, len(basis))
    coordinates = flat @ basis
    if basis.shape[1] == len(basis):
        return coordinates.reshape(columns.shape)
    remainder = compute_qr_factor((flat - coordinates @ basis.T).reshape(columns.shape).mT).mT
    return np.concatenate([coordinates.reshape(*columns.shape[:2], basis.shape[1]), remainder], axis=-1)
