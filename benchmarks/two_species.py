"""A reaction A → B → C. The model's rates are first order; in reality the first saturates and B also dimerises."""

from functools import cache

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import orthocal as oc

HOURS = (0.0, 6.0)
PARAMS = {"k1": (0.2, 3), "k2": (0.05, 1.5)}
# A is in mol/l and B in mg/l.
MG_PER_MOL = 180_000
WEIGHTS = {"A": 1.0, "B": 4 / MG_PER_MOL**2}
NOISE_SD = {"A": 0.02, "B": 0.01 * MG_PER_MOL}
TIMES = {"A": np.linspace(0.1, 5.9, 15), "B": np.linspace(0.15, 6, 20)}


def model(hours, k1, k2):
    """The solution of A' = −k1 A, B' = k1 A − k2 B from A = 1, B = 0."""
    first, second = np.exp(-k1 * hours), np.exp(-k2 * hours)
    return {"A": first, "B": MG_PER_MOL * k1 * (first - second) / (k2 - k1)}


@cache
def _solve_reality():
    def compute_rates(_, amounts):
        a, b = amounts
        conversion_rate = 1.6 * a / (1 + a)
        return [-conversion_rate, conversion_rate - 0.2 * b - 0.5 * b**2]

    return solve_ivp(compute_rates, HOURS, [1, 0], dense_output=True, rtol=1e-10, atol=1e-12).sol


def reality(hours):
    a, b = _solve_reality()(hours)
    return {"A": a, "B": MG_PER_MOL * b}


@cache
def compute_best_parameters():
    """θ*, by plain least squares on a fine grid."""
    hours = HOURS[1] * (np.arange(4000) + 0.5) / 4000
    true_values = reality(hours)

    def compute_residuals(theta):
        return np.concatenate(
            [
                weight**0.5 * (model(hours, *theta)[name] - true_values[name])
                for name, weight in WEIGHTS.items()
            ]
        )

    return tuple(least_squares(compute_residuals, [1, 0.4], xtol=1e-12).x)


def fit(seed, **options):
    """Each species is measured at its own times."""
    rng, hours = np.random.default_rng(seed), np.concatenate(list(TIMES.values()))
    species = np.repeat(list(TIMES), [len(times) for times in TIMES.values()])
    y = {
        name: np.where(species == name, values + NOISE_SD[name] * rng.standard_normal(len(hours)), np.nan)
        for name, values in reality(hours).items()
    }
    return oc.calibrate(model, hours, y, PARAMS, loss=oc.Loss(HOURS, weights=WEIGHTS), seed=seed, **options)
