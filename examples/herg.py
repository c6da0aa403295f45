"""Calibrate the hERG potassium channel against a recorded current, and predict another voltage protocol.

    python examples/herg.py SINE_WAVE.csv [ACTION_POTENTIAL.csv]

Each file has the columns time_ms, voltage_mV, current_nA and keep (0 for the spikes after a voltage step).
The model and the recordings of cell 5 are those of Beattie et al. (2018), J. Physiol. 596, 1813-1828.
"""

import sys

import numpy as np
import pandas as pd
from scipy.linalg.lapack import dtbtrs
from scipy.stats import loguniform

import orthocal as oc

# The least-squares fit of Clerx, Beattie, Gavaghan and Mirams (2019), doi:10.1016/j.bpj.2019.08.001.
PUBLISHED = {
    "p1": 2.260874e-4,
    "p2": 6.992032e-2,
    "p3": 3.449504e-5,
    "p4": 5.461205e-2,
    "p5": 8.732945e-2,
    "p6": 8.931296e-3,
    "p7": 5.149287e-3,
    "p8": 3.156126e-2,
    "p9": 0.1524272,
}
REVERSAL_MV = -88.357


def solve_gate(opening, closing, time_steps):
    """The open fraction, from steady state. It is exact for a voltage that is constant over each step."""
    steady_state = opening / (opening + closing)
    decay = np.exp(-(opening + closing)[:-1] * time_steps)
    # open[i + 1] = decay[i] open[i] + (1 − decay[i]) steady_state[i] is a bidiagonal system.
    bands = [np.ones(len(steady_state)), np.append(-decay, 0)]
    return dtbtrs(bands, np.append(steady_state[0], (1 - decay) * steady_state[:-1]), uplo="L", diag="U")[0]


def compute_current(x, p1, p2, p3, p4, p5, p6, p7, p8, p9):
    voltage, time_steps = x["voltage_mV"], np.diff(x["time_ms"])
    activated = solve_gate(p1 * np.exp(p2 * voltage), p3 * np.exp(-p4 * voltage), time_steps)
    recovered = solve_gate(p7 * np.exp(-p8 * voltage), p5 * np.exp(p6 * voltage), time_steps)
    return p9 * activated * recovered * (voltage - REVERSAL_MV)


def read_recording(path):
    """The model runs through every row. NaN leaves a row out of the comparison."""
    table = pd.read_csv(path)
    x = {name: table[name].to_numpy() for name in ("time_ms", "voltage_mV")}
    return x, table["current_nA"].where(table["keep"] == 1)


def calibrate(path, **options):
    params = {name: loguniform(value / 3, value * 3) for name, value in PUBLISHED.items()}
    return oc.calibrate(
        compute_current, *read_recording(path), params, drivers="voltage_mV", **{"seed": 1} | options
    )


def validate_protocol(fit, path):
    """The fraction of another protocol's measurements within the 95% band, its mean width, and the RMSE."""
    x, measured = read_recording(path)
    band, is_measured = fit.predict(x, what="measurement"), measured.notna().to_numpy()
    low, high = band.interval(0.95)
    coverage = measured.between(low, high)[is_measured].mean()
    return coverage, (high - low).mean(), np.sqrt(((measured - band.mean) ** 2).mean())


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    fit = calibrate(sys.argv[1])
    print(fit)
    for name, value in PUBLISHED.items():
        print(f"{name}: median {np.median(fit.draws[name]) / value - 1:+.2%} from the published value")
    for path in sys.argv[2:]:
        coverage, width, error = validate_protocol(fit, path)
        print(
            f"Other protocol: {coverage:.1%} within 95% bands {width:.3f} nA wide; RMS error {error:.4f} nA"
        )
