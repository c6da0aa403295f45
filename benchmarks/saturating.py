"""Models that saturate beyond the data, whose posteriors have long curved tails, against the exact posterior.

    python -m benchmarks.saturating [SEEDS [MODEL ...]]

The exact one shares no code with orthocal. It draws the nonlinear parameters from their priors and the linear ones
from their Gaussian given those, and weighs the draws by textbook dense algebra.
"""

import sys
import time
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from scipy.stats import qmc

import orthocal as oc
from benchmarks.dense_reference import build_quadrature, matern52

X, DOMAIN = np.linspace(0.1, 3, 30), [(0.1, 3)]
NOISE_SD, BIAS_SD, LENGTHSCALE = 0.05, 0.03, 1.0


@dataclass(frozen=True)
class Curve:
    """`columns(x, *nonlinear)` are what the linear parameters multiply. Those come first in `truth`."""

    columns: object
    linear: dict[str, tuple[float, float]]
    nonlinear: dict[str, tuple[float, float]]
    truth: tuple[float, ...]

    def __call__(self, x, *theta):
        count = len(self.linear)
        return sum(a * b for a, b in zip(theta[:count], self.columns(x, *theta[count:]), strict=True))

    @property
    def y(self):
        return self(X, *self.truth) + np.random.default_rng(1).normal(0, NOISE_SD, len(X))

    def fit(self, seed, is_biased):
        params = self.linear | self.nonlinear
        return oc.calibrate(
            lambda x, **theta: self(x, *(theta[name] for name in params)),
            X,
            self.y,
            params,
            bias=oc.Bias(lengthscale=LENGTHSCALE, sd=BIAS_SD) if is_biased else "none",
            noise_sd=NOISE_SD,
            seed=seed,
        )

    def sample_exact_posterior(self, is_biased, log_draws=20):
        """Draws and their weights. With a bias they come from the fit with none and more noise, reweighted."""
        rng, sd = np.random.default_rng(0), NOISE_SD * (1.2 if is_biased else 1)
        unit = qmc.Sobol(len(self.nonlinear), rng=0).random_base2(log_draws)
        nonlinear = qmc.scale(unit, *np.array(list(self.nonlinear.values())).T)
        batches = [
            self._sample_linear_parameters(batch, sd, rng)
            for batch in np.array_split(nonlinear, len(unit) // 2**14)
        ]
        theta, log_weights = map(np.concatenate, zip(*batches, strict=True))
        if not is_biased:
            return theta, softmax(log_weights)
        theta = theta[rng.choice(len(theta), 2**log_draws // 16, p=softmax(log_weights))]
        batches = [
            self._compute_log_likelihood_ratio(batch, sd)
            for batch in np.array_split(theta, len(theta) // 2**10)
        ]
        return theta, softmax(np.concatenate(batches))

    def _sample_linear_parameters(self, nonlinear, sd, rng):
        design = np.stack(np.broadcast_arrays(*self.columns(X, *nonlinear.T[..., None])), axis=-1) / sd
        q, r = np.linalg.qr(design)
        fitted = self.y / sd @ q
        linear = np.linalg.solve(r, (fitted + rng.standard_normal(fitted.shape))[..., None])[..., 0]
        low, high = np.array(list(self.linear.values())).T
        log_weights = 0.5 * (fitted**2).sum(axis=1) - np.linalg.slogdet(r)[1]
        is_inside = ((linear > low) & (linear < high)).all(axis=1)
        return np.hstack([linear, nonlinear])[is_inside], log_weights[is_inside]

    def _compute_log_likelihood_ratio(self, theta, sd):
        """Theorem 3's likelihood relative to that with no bias and noise `sd`, by complex-step gradients."""
        nodes, weights = build_quadrature(DOMAIN, 40)
        steps = theta[:, None] + 1e-30j * np.eye(theta.shape[1])
        gradients = self(nodes[:, 0], *np.moveaxis(steps, -1, 0)[..., None]).imag * 1e30
        directions = np.linalg.qr((gradients * weights).mT)[0]
        cross = matern52(X[:, None], nodes, [LENGTHSCALE]) @ directions
        gram = directions.mT @ matern52(nodes, nodes, [LENGTHSCALE]) @ directions
        bias = matern52(X[:, None], X[:, None], [LENGTHSCALE]) - cross @ np.linalg.solve(gram, cross.mT)
        covariance = BIAS_SD**2 * bias + NOISE_SD**2 * np.eye(len(X))
        residuals = self.y - self(X, *theta.T[..., None])
        quadratic_form = np.vecdot(residuals, np.linalg.solve(covariance, residuals[..., None])[..., 0])
        return 0.5 * (
            np.vecdot(residuals, residuals) / sd**2 - quadratic_form - np.linalg.slogdet(covariance)[1]
        )


CURVES = {
    "Logistic": Curve(
        lambda x, rate, middle: [1 / (1 + np.exp(-rate * (x - middle)))],
        {"top": (0, 20)},
        {"rate": (0, 6), "middle": (0, 8)},
        (2, 2, 2.9),
    ),
    "Gompertz": Curve(
        lambda x, lag, rate: [np.exp(-lag * np.exp(-rate * x))],
        {"top": (0, 50)},
        {"lag": (0, 10), "rate": (0, 3)},
        (3, 4, 0.5),
    ),
    "Hill": Curve(
        lambda x, half, power: [1 / (1 + (half / x) ** power), 1],
        {"top": (0, 10), "base": (-1, 1)},
        {"half": (0.1, 10), "power": (0.5, 5)},
        (2, 0, 2, 2),
    ),
    "Michaelis-Menten": Curve(
        lambda x, half: [x / (half + x)], {"top": (0, 100)}, {"half": (0, 300)}, (4, 8)
    ),
    "Rise": Curve(
        lambda x, rate: [-np.expm1(-rate * x), 1],
        {"top": (0, 100), "base": (-1, 1)},
        {"rate": (0, 2)},
        (4, 0, 0.2),
    ),
    "Two decays": Curve(
        lambda x, fast, slow: [np.exp(-fast * x), np.exp(-slow * x), 1],
        {"first": (0, 6), "second": (0, 5), "base": (-2, 2)},
        {"fast": (1, 8), "slow": (0, 1)},
        (3.5, 1.5, 0, 2.5, 0.4),
    ),
    "Richards": Curve(
        lambda x, rate, middle, shape: [(1 + np.exp(-rate * (x - middle))) ** -shape, 1],
        {"top": (0, 20), "base": (-1, 1)},
        {"rate": (0, 6), "middle": (0, 8), "shape": (0.2, 5)},
        (2, 0, 2, 2.4, 1),
    ),
}


def compute_tail_masses(fit, theta, weights):
    """The exact probability beyond each end of each parameter's 95% interval. Each should be 0.025."""
    low, high = np.quantile(fit.record.theta, [0.025, 0.975], axis=0)
    return np.concatenate([weights @ (theta < low), weights @ (theta > high)])


def main(seeds="10", *names):
    print("| Model | Bias | Min | Max | Converged | CPU s |\n|---|---|---|---|---|---|")
    for name in names or CURVES:
        for is_biased in (False, True):
            exact, start_time = CURVES[name].sample_exact_posterior(is_biased, 22), time.process_time()
            fits = [CURVES[name].fit(seed, is_biased) for seed in range(int(seeds))]
            seconds = (time.process_time() - start_time) / len(fits)
            masses, converged = (
                [compute_tail_masses(fit, *exact) for fit in fits],
                sum(fit.converged for fit in fits),
            )
            print(
                f"| {name} | {'orthogonal' if is_biased else 'none'} | {np.min(masses):.3f} | {np.max(masses):.3f} "
                f"| {converged} of {seeds} | {seconds:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
