"""Calibrate a simulator that you run yourself, as on a queue: orthocal says which runs to make.

The simulator is a cooling law with a fixed heat-transfer rate. The synthetic measurements come from a body
that also radiates, so it cools faster at first. The table of runs is left in the current folder.
"""

import numpy as np
import pandas as pd

import orthocal as oc

minutes = np.linspace(0, 30, 16)
temperature = 20 + 45 * np.exp(-0.05 * minutes) + 25 * np.exp(-0.2 * minutes)
temperature += np.random.default_rng(1).normal(0, 0.3, len(minutes))
measured = {"x": {"minutes": minutes}, "y": {"temperature": temperature}}
params = {"excess": (40, 100), "rate": (0.01, 0.2)}


def run_simulations(design):
    """One row for each run and time. A run that crashed would have NaN for its temperatures."""
    rows = design.merge(pd.DataFrame({"minutes": minutes}), how="cross")
    return rows.assign(temperature=20 + rows["excess"] * np.exp(-rows["rate"] * rows["minutes"]))


table = run_simulations(oc.design(params, 8))
for _ in range(5):
    design = oc.design(params, 4, runs=oc.Runs(table), **measured)
    print(f"After {len(table) // len(minutes)} runs: {design.attrs['advice']}")
    if not design.attrs["is_needed"]:
        break
    table = pd.concat([table, run_simulations(design)])
table.to_csv("runs.csv", index=False)

fit = oc.calibrate(oc.Runs(pd.read_csv("runs.csv")), **measured, params=params, seed=1)
print(fit)
