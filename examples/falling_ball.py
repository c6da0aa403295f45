"""Calibrate a model of a falling ball without drag, against heights with drag (Plumlee 2017, 5.2).

The measurements are synthetic, so the right answer is known: the parameters that bring the model closest to
the true path. Writes falling_ball.html and falling_ball.png in the current folder.
"""

import numpy as np

import orthocal as oc


def compute_true_height(time):
    """Reality, which a real study would not know: a fall from 8 m with drag."""
    return 8 + 2.5 * np.log(50 / 49 * (1 - np.tanh(np.arctanh(np.sqrt(0.02)) + np.sqrt(2) * time) ** 2))


time = np.linspace(0, 1, 21)
height = compute_true_height(time) + np.random.default_rng(1).normal(0, 0.02, len(time))

fit = oc.calibrate(
    "8 + v0 * time_s - g * time_s^2 / 2",
    x={"time_s": time},
    y={"height_m": height},
    params={"v0": (-10, 10), "g": (0, 20)},
    seed=1,
)
print(fit)

time_grid = np.linspace(0, 1, 10_001)
terms = np.column_stack([time_grid, -(time_grid**2) / 2])
best_v0, best_g = np.linalg.lstsq(terms, compute_true_height(time_grid) - 8)[0]
print(f"\nThe right answer, from the true path: v0 = {best_v0:.3f}, g = {best_g:.3f}.")

fit.plot().savefig("falling_ball.png")
print(f"Wrote falling_ball.png and the report {fit.report('falling_ball.html')}.")
