"""Two ODE posteriors from posteriordb, against the quantiles of its Stan reference draws.

    python -m benchmarks.posteriordb [--data ../shared/data] [--ess 200000] [--seed 1] [WORD ...]

Both have log-normal noise with a prior on its sd, and no bias. Differences are in reference posterior sds.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from scipy import stats

import orthocal as oc

QUANTILES = {"q2.5": 0.025, "median": 0.5, "q97.5": 0.975}


def integrate_rk4(compute_rate, state, times, step):
    """Return the state (..., times) at `times`, which are multiples of `step`. The last axis of `state` has size 1."""
    step_indices = np.rint(times / step).astype(int)
    states = [state]
    for start in step * np.arange(step_indices.max()):
        k1 = compute_rate(start, state)
        k2 = compute_rate(start + step / 2, state + step / 2 * k1)
        k3 = compute_rate(start + step / 2, state + step / 2 * k2)
        k4 = compute_rate(start + step, state + step * k3)
        state = state + step / 6 * (k1 + 2 * (k2 + k3) + k4)
        states.append(state)
    return np.concatenate([states[index] for index in step_indices], axis=-1)


def simulate_lynx_hare(t, alpha, beta, gamma, delta, initial_hare, initial_lynx):
    def compute_log_rate(_, log_state):
        hare, lynx = np.exp(log_state)
        return np.array([alpha - beta * lynx, delta * hare - gamma])

    start = np.log([np.atleast_1d(initial_hare), np.atleast_1d(initial_lynx)])
    hare, lynx = np.exp(integrate_rk4(compute_log_rate, start, t, step=0.2))
    return {"hare": hare, "lynx": lynx}


def build_positive_normal(mean, sd):
    return stats.truncnorm(-mean / sd, np.inf, mean, sd)


def build_lynx_hare(data):
    """Return the arguments of `calibrate`, and the reference's name for each key of `Fit.draws`."""
    hare, lynx = np.array([data["y_init"], *data["y"]]).T
    rate, interaction = build_positive_normal(1, 0.5), build_positive_normal(0.05, 0.05)
    params = {"alpha": rate, "beta": interaction, "gamma": rate, "delta": interaction}
    params |= dict.fromkeys(["initial_hare", "initial_lynx"], stats.lognorm(1, scale=10))
    arguments = {
        "model": simulate_lynx_hare,
        "x": np.array([0.0, *data["ts"]]),
        "y": {"hare": hare, "lynx": lynx},
        "params": params,
        "noise_sd": stats.lognorm(1, scale=np.exp(-1)),
    }
    references = [*(f"theta[{k}]" for k in range(1, 5)), "z_init[1]", "z_init[2]", "sigma[1]", "sigma[2]"]
    return arguments, dict(zip([*params, "noise_sd[hare]", "noise_sd[lynx]"], references, strict=True))


def build_one_compartment(data):
    """Return the arguments of `calibrate`, and the reference's name for each key of `Fit.draws`."""

    def simulate_concentration(t, k_a, k_m, v_m):
        def compute_rate(elapsed, concentration):
            absorption = data["D"] * k_a * np.exp(-k_a * elapsed)
            return (absorption - v_m * concentration / (k_m + np.abs(concentration))) / data["V"]

        return integrate_rk4(compute_rate, 0 * np.atleast_1d(k_a), t, step=0.05)

    arguments = {
        "model": simulate_concentration,
        "x": np.array(data["times"]),
        "y": np.array(data["C_hat"]),
        "params": dict.fromkeys(["k_a", "k_m", "v_m"], stats.halfcauchy()),
        "noise_sd": stats.halfcauchy(),
    }
    return arguments, {"k_a": "k_a", "k_m": "K_m", "v_m": "V_m", "noise_sd": "sigma"}


POSTERIORS = {"hudson_lynx_hare": build_lynx_hare, "one_comp_mm_elim_abs": build_one_compartment}


def compare_quantiles(path, ess, seed):
    """Print each quantile's difference from the reference in the file at `path`."""
    content = json.loads(path.read_text())
    arguments, reference_names = POSTERIORS[path.stem](content["data"])
    start = time.process_time()
    fit = oc.calibrate(**arguments, transform="log", bias="none", noise="iid", ess=ess, seed=seed)
    print(
        f"{path.stem}: {time.process_time() - start:.1f} CPU s, warnings {[item.code for item in fit.warnings]}"
    )
    print(f"  {'':16}" + "".join(f"{label:>9}" for label in QUANTILES))
    for name, reference_name in reference_names.items():
        reference = content["reference"][reference_name]
        expected = np.array([reference[label] for label in QUANTILES])
        differences = (np.quantile(fit.draws[name], list(QUANTILES.values())) - expected) / reference["sd"]
        print(f"  {name:16}" + "".join(f"{difference:+9.3f}" for difference in differences))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    # With several outputs each noise sd reaches about a fifteenth of this ESS, and its tail quantiles need thousands.
    parser.add_argument("--ess", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for posterior_name in POSTERIORS:
        if all(word in posterior_name for word in options.words):
            compare_quantiles(
                options.data / "posteriordb" / f"{posterior_name}.json", options.ess, options.seed
            )
