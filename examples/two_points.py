"""What orthogonality does to the bias's prior, on a domain of only two input points.

The example is from James Matuk's 2018 slides on Plumlee (2017). Writes two_points.png in the current folder.
"""

import numpy as np
from matplotlib.figure import Figure

import orthocal as oc
from orthocal.mathematics import LossFunction, constrained_covariance


def model(x, t):
    return t / 4 + 2 * x + np.sin(t * x)


def compute_ellipse(centre, covariance):
    """The edge of a two-dimensional normal distribution's 95% region, which may be flat."""
    variances, directions = np.linalg.eigh(covariance)
    angle = np.linspace(0, 2 * np.pi, 200)
    radii = np.sqrt(-2 * np.log(0.05) * variances.clip(0))
    return centre[:, None] + directions * radii @ [np.cos(angle), np.sin(angle)]


x, reality, params = np.array([1.0, 2.0]), np.array([2.3, 3.9]), {"t": (-4, 4)}
noise_sd = 0.02
l2 = oc.Loss(over="data")
# This kernel gives the covariance [[1, 0.75], [0.75, 1]] / 25 at the two inputs.
kernel = {"kernel": "gaussian", "lengthscale": (-2 * np.log(0.75)) ** -0.5, "sd": 0.2}
free, orthogonal = oc.Bias("koh", **kernel), oc.Bias("orthogonal", **kernel)

figure = Figure(figsize=(9, 4.6), layout="constrained")
figure.suptitle(f"95% regions for the two measurements, given θ (noise sd {noise_sd})")
cases = {"Kennedy-O'Hagan": (free, free), "Orthogonal": (orthogonal, l2)}
for axes, (name, (bias, loss)) in zip(
    figure.subplots(1, 2, sharex=True, sharey=True), cases.items(), strict=True
):
    theta = LossFunction(model, x, reality, params, loss).minimiser()
    covariance = constrained_covariance(model, x, theta, bias, l2)
    # The constraint removes variance. Scaling it back up compares the two priors at the same size.
    correlation = covariance / covariance.diagonal().mean()
    print(f"{name}: θ = {theta['t']:.4f}, and the bias's covariance is 1/25 of\n{correlation.round(3)}")

    axes.plot(*model(x[:, None], np.linspace(-0.45, 0.4, 100)), color="grey", label="the model, as t varies")
    axes.plot(*model(x, **theta), "o", color="C1", label="the model at θ")
    axes.fill(
        *compute_ellipse(model(x, **theta), correlation / 25 + noise_sd**2 * np.eye(2)),
        alpha=0.3,
        label="95% region",
    )
    axes.plot(*reality, "k*", markersize=10, label="reality")
    axes.set(title=f"{name}: θ = {theta['t']:.3f}", xlabel="y(1)", ylabel="y(2)", aspect="equal")
figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
figure.savefig("two_points.png")
print("Wrote two_points.png.")
