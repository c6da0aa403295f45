"""Each loss defines its own θ: four loss curves, and the posterior that goes with each.

This is the setting of Figure 3 in Plumlee (2017): the model t·x, measured up to 0.8 and judged over 0 to 1.
Writes four_posteriors.png in the current folder.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import orthocal as oc
from orthocal.mathematics import LossFunction


def reality(x):
    return 4 * x + x * np.sin(5 * x)


def bias(kind, sd):
    return oc.Bias(kind, kernel="matern32", lengthscale=np.sqrt(3) / 2, sd=sd)


x = np.linspace(0, 0.8, 17)
l2, sobolev = oc.Loss(over=(0, 1)), oc.Loss(over=(0, 1), order=1)
# For each method: what to give `calibrate`, and the loss whose minimiser it estimates.
# These sds give each bias a prior variance of 0.25, on average over the domain.
methods = {
    "no bias": ({"bias": "none"}, oc.Loss(over="data")),
    "Kennedy-O'Hagan": ({"bias": bias("koh", 0.5)}, bias("koh", 0.5)),
    "orthogonal, L²": ({"bias": bias("orthogonal", 1.1379), "loss": l2}, l2),
    "orthogonal, Sobolev": ({"bias": bias("orthogonal", 0.5642), "loss": sobolev}, sobolev),
}

figure = Figure(figsize=(12, 5), layout="constrained")
grid = figure.subplots(2, 4, sharex=True)
t = np.linspace(0.5, 5, 200)
for (top_axes, bottom_axes), (name, (options, loss)) in zip(grid.T, methods.items(), strict=True):
    curve = LossFunction("t * x", x, reality, {"t": (0, 6)}, loss)
    best = curve.minimiser()["t"]
    fit = oc.calibrate("t * x", x, reality(x), {"t": stats.norm(0, 1)}, noise_sd=0.02, seed=1, **options)
    estimate = fit.estimates()["t"]
    print(
        f"{name}: the loss is least at {best:.3f}; the posterior is {estimate.mean:.3f} ± {estimate.sd:.3f}"
    )

    top_axes.plot(t, curve(t=t))
    top_axes.set(title=name, ylabel="loss")
    bottom_axes.hist(fit.draws["t"].ravel(), bins=40, density=True, histtype="stepfilled")
    bottom_axes.set(xlabel="t", ylabel="posterior density")
    for axes in (top_axes, bottom_axes):
        axes.axvline(best, color="black", linestyle=":")
figure.savefig("four_posteriors.png")
print("Wrote four_posteriors.png.")
