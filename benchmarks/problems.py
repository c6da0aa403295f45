"""Synthetic problems whose best-fitting parameters are known. The tests use them too."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import qmc

import orthocal as oc


@dataclass(frozen=True)
class Problem:
    """Reality, an imperfect model of it, and θ*: the L² minimiser over the domain."""

    reality: Callable
    model: Callable
    domain: list[tuple[float, float]]
    params: dict[str, tuple[float, float]]
    noise_sd: float
    best: tuple[float, ...] | None = None
    is_smooth: bool = True

    def design(self, row_count, rng):
        """Midpoints of equal cells in one input; a Latin hypercube in several."""
        low, high = np.array(self.domain).T
        if len(self.domain) == 1:
            return low + (high - low) * (np.arange(row_count) + 0.5) / row_count
        return low + (high - low) * qmc.LatinHypercube(len(low), rng=rng).random(row_count)

    def measure(self, x, rng):
        return self.reality(x) + self.noise_sd * rng.standard_normal(len(x))

    def fit(self, row_count, seed, x=None, **options):
        """Calibrate against fresh data, with default settings apart from `over`."""
        rng = np.random.default_rng([seed, row_count])
        x = self.design(row_count, rng) if x is None else x
        options = {"loss": oc.Loss(over=self.domain), "seed": seed} | options
        return oc.calibrate(options.pop("model", self.model), x, self.measure(x, rng), self.params, **options)

    def solve_best_parameters(self):
        """With θ* found by plain least squares on 65,536 Sobol points."""
        low, high = np.array(self.domain).T
        x = low + (high - low) * qmc.Sobol(len(low), rng=0).random_base2(16)
        x = x[:, 0] if len(low) == 1 else x
        y, bounds = self.reality(x), np.array(list(self.params.values())).T
        solution = least_squares(
            lambda t: self.model(x, *t) - y, bounds.mean(axis=0), bounds=bounds, xtol=1e-12
        )
        return replace(self, best=tuple(solution.x))


def line(x, t):
    return t * x


def tuo_wu_reality(x):
    return np.exp(x / 10) * np.sin(x)


def tuo_wu(x, t):
    return tuo_wu_reality(x) - np.sqrt(t**2 - t + 1) * (np.sin(t * x) + np.cos(t * x))


def goh(x, t1, t2):
    x1, x2 = x[:, 0], x[:, 1]
    top = 1000 * t1 * x1**3 + 1900 * x1**2 + 2092 * x1 + 60
    return (1 - np.exp(-1 / (2 * x2))) * top / (100 * t2 * x1**3 + 500 * x1**2 + 4 * x1 + 20)


def goh_reality(x):
    return goh(x, 0.2, 0.1) + (10 * x[:, 0] ** 2 + 4 * x[:, 1] ** 2) / (50 * x[:, 0] * x[:, 1] + 10)


def ball_with_drag(x):
    return 8 + 2.5 * np.log(50 / 49 - 50 / 49 * np.tanh(np.arctanh(np.sqrt(0.02)) + np.sqrt(2) * x) ** 2)


def ion_channel(x, t1, t2, t3):
    """The open probability e1ᵀ expm(exp(x) A) e4, broadcast over θ. A is similar to a symmetric matrix."""
    t1, t2, t3 = np.broadcast_arrays(*map(np.atleast_1d, (t1, t2, t3)))
    matrix = np.zeros((*t1.shape, 4, 4))
    matrix[..., range(4), range(4)] = -np.stack([t2 + t3, t1 + t2, t1 + t2, t1], axis=-1)
    matrix[..., range(1, 4), range(3)] = np.sqrt(t1 * t2)[..., None]
    rates, vectors = np.linalg.eigh(matrix)
    terms = vectors[..., 0, :] * vectors[..., 3, :] * np.exp(rates * np.exp(x)[:, None])
    return (t1 / t2) ** 1.5 * terms.sum(axis=-1)


def ion_channel_matrix(t1, t2, t3):
    return np.array([[-t2 - t3, t1, 0, 0], [t2, -t1 - t2, t1, 0], [0, t2, -t1 - t2, t1], [0, 0, t2, -t1]])


ION_CHANNEL_PARAMS = {"t1": (0, 10), "t2": (0, 10), "t3": (0, 10)}

ONE_PARAMETER = {
    "Pedagogical": Problem(
        lambda x: 4 * x + x * np.sin(5 * x), line, [(0, 1)], {"t": (2, 6)}, 0.2, (3.565277,)
    ),
    "Tuo-Wu": Problem(tuo_wu_reality, tuo_wu, [(0, 2 * np.pi)], {"t": (-1, 1)}, 0.3, (-0.1789,)),
    "Gu-Wang": Problem(
        lambda x: x * np.cos(1.5 * x) + x,
        lambda x, t: np.sin(t * x) + x,
        [(0, 5)],
        {"t": (0, 3)},
        0.2,
        (1.8772,),
    ),
    "Exact": Problem(
        lambda x: np.exp(-1.7 * x), lambda x, t: np.exp(-t * x), [(0, 3)], {"t": (0.5, 4)}, 0.05, (1.7,)
    ),
    "Machine": Problem(
        lambda x: 0.65 * x / (1 + x / 20), line, [(0.2, 4)], {"t": (0.5, 0.65)}, 0.01, (0.56587,)
    ),
    "Step": Problem(
        lambda x: 2 * x + abs(x - 0.37) + 0.3 * (x > 0.8),
        line,
        [(0, 1)],
        {"t": (1.5, 3.5)},
        0.05,
        (2.6577,),
        False,
    ),
    "Decay": Problem(
        lambda x: 3.5 * np.exp(-1.7 * x) + 1.5 * np.exp(-0.2 * x),
        lambda x, t: 5 * np.exp(-t * x),
        [(0, 3)],
        {"t": (0.4, 2.5)},
        0.05,
        (0.8571,),
    ),
}
PEDAGOGICAL = ONE_PARAMETER["Pedagogical"]
GOH = Problem(goh_reality, goh, [(0, 1), (0, 1)], {"t1": (0, 1), "t2": (0, 1)}, 0.25, (0.476, 0.073))

FALLING_BALL_TIMES = np.array([0.10, 0.15, 0.20, 0.40, 0.70, 0.75, 0.95, 1.00])
FALLING_BALL = Problem(
    ball_with_drag,
    lambda x, v0, g: 8 + v0 * x - g * x**2 / 2,
    [(0, 1)],
    {"v0": (-10, 10), "g": (0, 20)},
    0.1,
    (-1.63773, 5.89641),
)


def reactor(x, rate, activation, order, offset):
    return rate * np.exp(-activation * (1 - x[:, 0])) * (0.2 + x[:, 1]) ** order + offset * x[:, 2]


def reactor_reality(x):
    return reactor(x, 3, 1.2, 0.8, 1) / (1 + 0.4 * x[:, 0] * x[:, 1]) + 0.3 * np.sin(4 * x[:, 2])


def beam(x, a, b, c, d, e, f):
    return a * x[:, 0] ** 2 / (b + x[:, 1]) + c * np.sin(d * x[:, 2]) + e * x[:, 3] + f


def beam_reality(x):
    return beam(x, 2, 0.6, 1.5, 2.5, -1, 0.5) + 0.6 * x[:, 0] * x[:, 3] + 0.25 * np.cos(3 * x[:, 1] + x[:, 2])


def plant(x, a, b, c, d, e, f, g, h):
    flow = a * np.exp(-b * x[:, 0]) + c * x[:, 1] * x[:, 2] + d * np.sin(e * x[:, 3])
    return flow + f * x[:, 4] ** 2 + g * x[:, 5] + h * x[:, 1]


def plant_reality(x):
    missing = 0.5 * x[:, 0] * x[:, 4] + 0.3 * np.sin(3 * x[:, 5] + x[:, 2])
    return plant(x, 3, 2, 1.5, 1, 3, -1, 0.8, 0.5) + missing


# Problems that no default was tuned to. Call `solved` for their θ*.
SEVERAL_INPUTS = {
    "Reactor": Problem(
        reactor_reality,
        reactor,
        [(0, 1)] * 3,
        {"rate": (0.5, 6), "activation": (0, 3), "order": (0, 2), "offset": (-2, 3)},
        0.05,
    ),
    "Beam": Problem(
        beam_reality,
        beam,
        [(0, 1)] * 4,
        {"a": (0.5, 6), "b": (0.1, 2), "c": (0.3, 4), "d": (1, 4), "e": (-3, 2), "f": (-2, 3)},
        0.05,
    ),
    "Plant": Problem(
        plant_reality,
        plant,
        [(0, 1)] * 6,
        {
            "a": (1, 6),
            "b": (0.3, 4),
            "c": (-1, 4),
            "d": (0.2, 3),
            "e": (1.5, 4.5),
            "f": (-3, 2),
            "g": (-2, 3),
            "h": (-2, 3),
        },
        0.05,
    ),
}


def spectral_line(x, height, centre, width, level):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + level


def spot(x, a, b):
    return a * np.exp(-0.5 * (((x - 0.5) / 0.08) ** 2).sum(axis=1)) + b * x[:, 0]


# A narrow peak on a baseline that the model gets wrong. Call `solved` for their θ*.
LINE = Problem(
    lambda x: spectral_line(x, 1.5, 0.43, 0.005, 0.2) + 0.1 * np.sin(5 * x),
    spectral_line,
    [(0, 1)],
    {"height": (0, 3), "centre": (0.405, 0.455), "width": (0.002, 0.015), "level": (-1, 1)},
    0.03,
)
SPOT = Problem(
    lambda x: spot(x, 1.5, 1) + 0.4 * np.sin(5 * x[:, 0]) * x[:, 1] + 0.5 * np.cos(6 * x[:, 1]),
    spot,
    [(0, 1)] * 2,
    {"a": (0, 3), "b": (-1, 3)},
    0.03,
)
