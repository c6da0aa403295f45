"""A sodium channel's current, calibrated three ways side by side (Plumlee 2017, 5.3).

    python ion_channel.py [TRACE.csv]

The trace has the columns log_time and normalized_current. Without one, a synthetic trace is used.
Writes ion_channel.png in the current folder.
"""

import sys

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import orthocal as oc


def open_probability(log_time, t1, t2, t3):
    """Three closed states and an open one: t1 is the rate towards open, t2 back, and t3 out of open.

    The rate matrix is similar to a symmetric one, so its exponential comes from `eigh`. That lets the
    parameters be columns, and orthocal then tries many values in one call.
    """
    t1, t2, t3 = np.broadcast_arrays(*map(np.atleast_1d, (t1, t2, t3)))
    matrix = np.zeros((*t1.shape, 4, 4))
    matrix[..., range(4), range(4)] = -np.stack([t2 + t3, t1 + t2, t1 + t2, t1], axis=-1)
    matrix[..., range(1, 4), range(3)] = np.sqrt(t1 * t2)[..., None]
    rates, vectors = np.linalg.eigh(matrix)
    terms = vectors[..., 0, :] * vectors[..., 3, :] * np.exp(rates * np.exp(log_time)[:, None])
    return (t1 / t2) ** 1.5 * terms.sum(axis=-1)


def simulate_recording():
    """A channel whose current has a slow part that the model lacks."""
    log_time = np.linspace(-1.7, 2.85, 19)
    current = open_probability(log_time, 5, 4, 3.7) + 0.02 * np.exp(-np.exp(log_time) / 4)
    current += np.random.default_rng(1).normal(0, 0.001, len(log_time))
    return pd.DataFrame({"log_time": log_time, "normalized_current": current})


source = sys.argv[1] if len(sys.argv) > 1 else "a synthetic trace"
recording = pd.read_csv(source) if len(sys.argv) > 1 else simulate_recording()
print(f"Calibrating against {source}.")

kernel = {"kernel": "matern32", "lengthscale": np.sqrt(3), "sd": 0.02}
methods = {
    "Kennedy-O'Hagan": {"bias": oc.Bias("koh", **kernel)},
    "orthogonal, L²": {"bias": oc.Bias("orthogonal", **kernel)},
    "orthogonal, Sobolev": {"bias": oc.Bias("orthogonal", **kernel), "loss": oc.Loss(order=1)},
}
params = {"t1": (0, 10), "t2": (0, 10), "t3": (0, 10)}

figure = Figure(figsize=(12.6, 6.8), layout="constrained")
figure.suptitle(f"Calibrated against {source}", parse_math=False)
for (top_axes, bottom_axes), (name, options) in zip(figure.subfigures(2, 3).T, methods.items(), strict=True):
    fit = oc.calibrate(
        open_probability,
        recording.log_time,
        recording.normalized_current,
        params,
        noise_sd=0.001,
        ess=1000,
        seed=1,
        **options,
    )
    print(f"{name}:", ", ".join(f"{key} = {e.mean:.2f} ± {e.sd:.2f}" for key, e in fit.estimates().items()))
    fit.plot("fit", figure=top_axes).axes[0].set_title(name)
    fit.plot("bias", figure=bottom_axes)
figure.savefig("ion_channel.png")
print("Wrote ion_channel.png.")
