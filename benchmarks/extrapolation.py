"""Coverage of reality's 95% band beyond the measured inputs: `python -m benchmarks.extrapolation`."""

import numpy as np

import orthocal as oc

SEED_COUNT, ROW_COUNT = 6, 25
# Distances past the last measurement, as fractions of the measured range.
DISTANCES = np.array([0.1, 0.25, 0.5, 1.0])
MEASURED_LOAD, OTHER_LOAD = 1.0, 1.5
# Each problem is (model formula, reality, noise sd). The measurements have x from 0 to 1 and a constant load.
PROBLEMS = {
    "oscillation": ("a*x*load", lambda x, load: load * (4 * x + x * np.sin(5 * x)), 0.1),
    "curvature": ("a*x*load + b", lambda x, load: 1 + 2 * x * load + 0.8 * (x * load) ** 2, 0.05),
    "offset decay": ("a*exp(-b*x*load)", lambda x, load: 2.5 * np.exp(-3 * x * load) + 0.5, 0.03),
    "saturation": ("a*sqrt(x*load + 0.1)", lambda x, load: 4 * (x * load + 0.1) / (0.6 + x * load), 0.05),
    "drag": ("a*x^2*load", lambda x, load: 4 * np.log(np.cosh(1.2 * x * load**0.5)), 0.03),
    "exact": ("a*x*load + b", lambda x, load: 1 + 2 * x * load, 0.05),
}


def fit_problem(name: str, seed: int) -> oc.Fit:
    """Calibrate one problem against one realisation of its noise."""
    formula, reality, noise_sd = PROBLEMS[name]
    x = np.linspace(0, 1, ROW_COUNT)
    y = reality(x, MEASURED_LOAD) + np.random.default_rng(seed).normal(0, noise_sd, ROW_COUNT)
    params = {"a": (0, 8)} | ({"b": (-1, 5)} if "b" in formula else {})
    inputs = {"x": x, "load": np.full(ROW_COUNT, MEASURED_LOAD)}
    return oc.calibrate(formula, inputs, y, params, ess=200, seed=seed)


def measure_coverage(name: str, fit: oc.Fit) -> np.ndarray:
    """Return the coverage at each of DISTANCES, then the mean coverage at OTHER_LOAD."""
    x = np.r_[1 + DISTANCES, 0.2, 0.4, 0.6, 0.8]
    load = np.where(x > 1, MEASURED_LOAD, OTHER_LOAD)
    band = fit.predict({"x": x, "load": load})
    assert isinstance(band, oc.Band)
    (low, high), expected = band.interval(), PROBLEMS[name][1](x, load)
    is_covered = (low <= expected) & (expected <= high)
    return np.append(is_covered[: len(DISTANCES)], is_covered[len(DISTANCES) :].mean())


def main() -> None:
    """Print the coverage of each problem and the mean over all of them."""
    print(f"{'distance':14}", *(f"{distance:5}" for distance in DISTANCES), " load")
    rows = {
        name: np.mean([measure_coverage(name, fit_problem(name, seed)) for seed in range(SEED_COUNT)], axis=0)
        for name in PROBLEMS
    }
    for name, row in (rows | {"all": np.mean(list(rows.values()), axis=0)}).items():
        print(f"{name:14}", *(f"{coverage:5.2f}" for coverage in row))


if __name__ == "__main__":
    main()
