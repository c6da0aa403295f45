"""Product correlation functions, and their derivatives in closed form."""

from dataclasses import dataclass
from math import prod

import numpy as np

from orthocal.utilities.arrays import FloatArray, IntArray

# Each family is P(s) exp(−s) or P(s) exp(−s²/2) with s = rate·|d|/ℓ: its rate and P's coefficients.
_FAMILIES = {
    "matern32": (3**0.5, (1.0, 1.0)),
    "matern52": (5**0.5, (1.0, 1.0, 1 / 3)),
    "gaussian": (1.0, (1.0,)),
}
# How many times a bias from each family can be differentiated.
SMOOTHNESS = {"matern32": 1, "matern52": 2, "gaussian": np.inf}


@dataclass(frozen=True)
class Kernel:
    """A correlation `family`, and the `columns` of the inputs that the bias depends on."""

    family: str
    columns: tuple[int, ...]
    is_categorical: tuple[bool, ...]  # any two different labels are a distance of 1 apart

    @property
    def series_column(self) -> int:
        """The first numeric input, along which a series is ordered."""
        return self.columns[self.is_categorical.index(False)]


@dataclass(frozen=True)
class Sites:
    """Points at which the bias, or a derivative of it, is evaluated."""

    points: FloatArray  # (sites, inputs)
    derivative_orders: IntArray  # the derivative's order in each input

    @classmethod
    def from_points(cls, points: FloatArray) -> Sites:
        """Return the sites of the undifferentiated bias at `points` (sites, inputs)."""
        return cls(points, np.zeros(points.shape, dtype=np.int8))

    def equal_points(self, points: FloatArray) -> bool:
        """Return whether these are the sites of the undifferentiated bias at `points`."""
        return np.array_equal(self.points, points) and not self.derivative_orders.any()

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: slice | IntArray) -> Sites:
        return Sites(self.points[index], self.derivative_orders[index])

    def __add__(self, other: Sites) -> Sites:
        return Sites(
            np.vstack([self.points, other.points]),
            np.vstack([self.derivative_orders, other.derivative_orders]),
        )


class Correlation:
    """The correlation between two fixed sets of sites, as a function of the lengthscales.

    In each input it is a polynomial in 1/ℓ times an exponential, so all that depends on the sites is
    tabulated once, and a batch of lengthscales costs a few matrix products. Sites with a further leading
    axis give a stack of matrices.
    """

    def __init__(self, kernel: Kernel, left: Sites, right: Sites | None = None) -> None:
        self._family = kernel.family
        self._shape = (*left.points.shape[:-1], (left if right is None else right).points.shape[-2])
        height, width = self._shape[-2:]
        self._triangle_indices: IntArray | None = None
        if right is None:  # symmetric: only the lower triangle is computed
            rows, columns = np.tril_indices(height)
            self._triangle_indices = np.empty((height, width), dtype=np.intp)
            self._triangle_indices[rows, columns] = self._triangle_indices[columns, rows] = np.arange(
                len(rows)
            )
            right = left
        else:
            rows, columns = np.ogrid[:height, :width]
        self._pair_shape = (*self._shape[:-2], *np.broadcast(rows, columns).shape)
        self._exponents = np.empty((len(kernel.columns), prod(self._pair_shape)))
        self._polynomials = []
        for index, (column, is_categorical) in enumerate(
            zip(kernel.columns, kernel.is_categorical, strict=True)
        ):
            difference = left.points[..., column].take(rows, -1) - right.points[..., column].take(columns, -1)
            distance = (difference != 0).astype(float) if is_categorical else np.abs(difference)
            self._exponents[index] = (-0.5 * distance**2 if self._family == "gaussian" else -distance).ravel()
            orders = (
                left.derivative_orders[..., column].take(rows, -1),
                right.derivative_orders[..., column].take(columns, -1),
            )
            self._polynomials.append(_tabulate_coefficients(self._family, distance, difference, *orders))

    def __call__(self, lengthscales: FloatArray) -> FloatArray:
        """Return the matrices (batch, left, right) for `lengthscales` (batch, inputs of the bias)."""
        rates = _FAMILIES[self._family][0] / lengthscales
        values = np.dot(rates**2 if self._family == "gaussian" else rates, self._exponents)
        np.exp(values, out=values)
        for rate, table in zip(rates.T, self._polynomials, strict=True):
            values *= np.dot(rate[:, None] ** np.arange(len(table)), table)
        values = values.reshape(len(lengthscales), *self._pair_shape)
        return np.asarray(
            values if self._triangle_indices is None else values.take(self._triangle_indices, axis=-1)
        )


def _tabulate_coefficients(
    family: str, distance: FloatArray, difference: FloatArray, left_orders: IntArray, right_orders: IntArray
) -> FloatArray:
    """Return the coefficient of each power of rate/ℓ for each pair of sites, (powers, pairs)."""
    max_order = int(left_orders.max(initial=0) + right_orders.max(initial=0))
    polynomials = _compute_derivative_polynomials(family, max_order)
    table = np.zeros((max_order + len(polynomials[-1]), *distance.shape))
    for order, coefficients in enumerate(polynomials):
        term = (
            (left_orders + right_orders == order)
            * np.sign(difference) ** (order % 2)
            * (-1.0) ** right_orders
            if max_order
            else 1.0
        )
        for power, coefficient in enumerate(coefficients):
            term = term * distance if power else term
            table[order + power] += coefficient * term
    return table.reshape(len(table), distance.size)


def _compute_derivative_polynomials(family: str, max_order: int) -> list[FloatArray]:
    """Return the polynomials that multiply the exponential in the kernel's derivatives with respect to s."""
    polynomials = [np.array(_FAMILIES[family][1])]
    for _ in range(max_order):
        previous = polynomials[-1]
        derivative = -np.append(0.0, previous) if family == "gaussian" else -previous
        derivative[: len(previous) - 1] += previous[1:] * np.arange(1, len(previous))
        polynomials.append(derivative)
    return polynomials


def compute_prior_variances(kernel: Kernel, sites: Sites, lengthscales: FloatArray) -> FloatArray:
    """Return the diagonal of the correlation matrix of `sites`, for one vector of `lengthscales`."""
    variances = np.ones(len(sites))
    for column, lengthscale in zip(kernel.columns, lengthscales, strict=True):
        orders = sites.derivative_orders[:, column].astype(int)
        at_zero = np.array(
            [
                abs(polynomial[0])
                for polynomial in _compute_derivative_polynomials(kernel.family, 2 * orders.max(initial=0))
            ]
        )
        variances *= at_zero[2 * orders] * (_FAMILIES[kernel.family][0] / lengthscale) ** (2 * orders)
    return variances
