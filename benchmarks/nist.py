"""NIST's observed nonlinear regression sets: posterior medians beside the certified least-squares values.

python -m benchmarks.nist DIRECTORY [SEED [NAME...]]
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import orthocal as oc


def list_observed_sets(directory):
    index = pd.read_csv(directory / "index.csv")
    return list(index.dataset[index.origin == "observed"])


def fit_set(directory, name, seed=1, noise="auto"):
    """The fit, and the largest difference between a median and its certified value, in certified sds."""
    left_side, formula = pd.read_csv(directory / "index.csv", index_col="dataset").model[name].split("=")
    certified = pd.read_csv(directory / "certified_parameters.csv", index_col="dataset").loc[name]
    reference_values = certified[["start1", "start2", "certified_value"]].to_numpy()
    margin = np.maximum(np.ptp(reference_values, axis=1) / 4, 3 * certified.certified_sd.to_numpy())
    bounds = zip(reference_values.min(axis=1) - margin, reference_values.max(axis=1) + margin, strict=True)
    table = pd.read_csv(directory / f"{name}.csv")
    y = np.log(table.y) if "log" in left_side else table.y
    params = dict(zip(certified.parameter, bounds, strict=True))
    fit = oc.calibrate(
        formula.strip(), table.drop(columns="y"), y, params, loss=oc.Loss("data"), noise=noise, seed=seed
    )
    medians = [np.median(fit.draws[name]) for name in params]
    return fit, float((np.abs(medians - certified.certified_value) / certified.certified_sd).max())


if __name__ == "__main__":
    directory, seed = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1
    for name in sys.argv[3:] or list_observed_sets(directory):
        start = time.process_time()
        fit, max_deviation = fit_set(directory, name, seed)
        codes = ", ".join(warning.code for warning in fit.warnings)
        print(
            f"{name:10} deviation {max_deviation:5.2f} sd  {time.process_time() - start:5.1f} s  {codes}",
            flush=True,
        )
