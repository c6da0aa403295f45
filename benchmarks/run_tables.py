"""Tables of runs: made from the synthetic problems, or read from the real data sets. The tests use them too."""

import numpy as np
import pandas as pd
from scipy.stats import qmc

import orthocal as oc


def sample_latin_hypercube(bounds, count, seed):
    low, high = np.array(list(bounds)).T
    return low + (high - low) * qmc.LatinHypercube(len(low), rng=seed).random(count)


def build_scattered_runs(problem, count, seed=0):
    """Runs at a random Latin hypercube over the inputs and parameters together."""
    input_count = len(problem.domain)
    x, theta = np.hsplit(
        sample_latin_hypercube([*problem.domain, *problem.params.values()], count, seed), [input_count]
    )
    x = x[:, 0] if input_count == 1 else x
    return oc.Runs(x, dict(zip(problem.params, theta.T, strict=True)), problem.model(x, *theta.T))


def build_curve_runs(problem, count, grid, seed=0):
    """A curve on the grid for each point of a random Latin hypercube over the parameters."""
    theta = sample_latin_hypercube(problem.params.values(), count, seed)
    values = np.array([problem.model(grid, *point) for point in theta])
    return oc.Runs(grid, dict(zip(problem.params, theta.T, strict=True)), values)


def read_spot_weld_arguments(data_directory):
    """The arguments of `calibrate`."""
    field, runs = (
        pd.read_csv(data_directory / "spot_weld" / f"{name}.csv") for name in ("field", "simulator_runs")
    )
    x = field[["load", "current", "thickness"]]
    return {"model": oc.Runs(runs), "x": x, "y": field["diameter"], "params": {"tuning": (0.8, 8)}}


def read_flyer_plate_arguments(data_directory):
    """The arguments of `calibrate` for Al-5083: four velocities of each of three shots, as SEPIA uses them."""
    directory = data_directory / "al5083_flyer_plate"
    design = pd.read_csv(directory / "design.csv", index_col="run")
    field = pd.read_csv(directory / "field_features.csv", index_col="shot")
    features = pd.read_csv(directory / "simulator_features.csv", index_col=["shot", "run"])
    names = {f"{shot} {point}": (shot, point) for shot in field.index for point in ("V4", "V6", "V8", "V10")}
    simulated = {
        name: 1e4 * features.loc[shot].loc[design.index, point] for name, (shot, point) in names.items()
    }
    return {
        "model": oc.Runs(None, design, simulated),
        "x": None,
        "y": {name: [field.loc[index]] for name, index in names.items()},
        "params": {name: (column.min(), column.max()) for name, column in design.items()},
        "noise_sd": {name: np.sqrt(0.01 * field.loc[index]) for name, index in names.items()},
    }


def read_flyer_plate_by_shot_arguments(data_directory):
    """The same as its files have it: four outputs, with the shot as a text input."""
    directory, points = data_directory / "al5083_flyer_plate", ["V4", "V6", "V8", "V10"]
    field, params = (
        pd.read_csv(directory / "field_features.csv"),
        read_flyer_plate_arguments(data_directory)["params"],
    )
    runs = pd.read_csv(directory / "simulator_features.csv").merge(pd.read_csv(directory / "design.csv"))
    return {
        "model": oc.Runs(runs[["shot", *params]].join(1e4 * runs[points])),
        "x": field[["shot"]],
        "y": field[points],
        "params": params,
        "noise_sd": {point: np.sqrt(0.01 * field[point]) for point in points},
    }
