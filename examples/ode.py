"""Calibrate an ODE with two measured outputs: the reaction A → B → C.

In the synthetic measurements the second step slows as B builds up, which the model ignores. B is measured
half as often as A. Writes ode.html in the current folder.
"""

import numpy as np
from scipy.integrate import odeint

import orthocal as oc


def reaction(time, k1, k2, saturation=0.0):
    """orthocal passes sorted times, but not always the measured ones, so start the solver at 0 yourself."""

    def compute_rates(amounts, _):
        a, b = amounts
        return -k1 * a, k1 * a - k2 * b / (1 + saturation * b)

    a, b = odeint(compute_rates, [1.0, 0.0], np.append(0.0, time))[1:].T
    return {"A": a, "B": b}


time = np.linspace(0.25, 10, 40)
rng = np.random.default_rng(1)
reality = reaction(time, k1=0.8, k2=0.5, saturation=1.5)
measured = {name: values + rng.normal(0, 0.01, len(time)) for name, values in reality.items()}
measured["B"][1::2] = np.nan

fit = oc.calibrate(
    reaction,
    time,
    measured,
    params={"k1": (0.1, 3), "k2": (0.05, 2)},
    loss=oc.Loss(weights={"A": 1, "B": 1}),  # both are in the same unit
    ess=1000,
    seed=1,
)
print(fit)

low, high = fit.predict([2.0], output="B").interval()
print(
    f"\nB at time 2 is from {low[0]:.3f} to {high[0]:.3f}; in truth {reaction([2.0], 0.8, 0.5, 1.5)['B'][0]:.3f}."
)
print(f"Wrote {fit.report('ode.html')}.")
