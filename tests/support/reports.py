"""Small fits of every shape that plots and the report must handle, each made once."""

from functools import cache

import numpy as np
from scipy import stats
from scipy.signal import lfilter

import orthocal as oc

# Each would run, parse as TeX or break the markup if it were not treated as text.
AWKWARD_INPUT = "t <script>alert(1)</script>"
AWKWARD_OUTPUT = r"$\nonsense{$ & <i>"
AWKWARD_LABELS = ('a"><img src=x>', "冷 $1 to $2\x07")
AWKWARD_PARAMETER = "_k</svg>"
QUICK = {"ess": 200, "seed": 1}


def noise(sd, count):
    return np.random.default_rng(1).normal(0, sd, count)


def reality(x):
    return 4 * x + x * np.sin(5 * x)


@cache
def line(n=30, **options):
    x = (np.arange(n) + 0.5) / n
    options = {"loss": oc.Loss(over=(0, 1))} | QUICK | options
    return oc.calibrate("t * x", x, reality(x) + noise(0.1, n), {"t": (2, 6)}, **options)


@cache
def awkward_names():
    """Two outputs with gaps, a text input, inputs across decades and a parameter on its bound."""

    def model(x, **theta):
        speed = np.where(x["case"] == AWKWARD_LABELS[0], 2, 1)
        left = theta["a"] * np.exp(-theta[AWKWARD_PARAMETER] * speed * x[AWKWARD_INPUT])
        return {AWKWARD_OUTPUT: left, "made": 1e6 * (theta["a"] - left)}

    x = {AWKWARD_INPUT: np.tile(np.geomspace(0.01, 5, 12), 2), "case": np.repeat(AWKWARD_LABELS, 12)}
    y = {name: v + np.ptp(v) * noise(0.02, 24) for name, v in model(x, a=2, **{AWKWARD_PARAMETER: 1}).items()}
    y["made"][::3] = np.nan
    return oc.calibrate(
        model, x, y, {AWKWARD_PARAMETER: stats.loguniform(1e-3, 1e3), "a": (0, 1.98)}, **QUICK
    )


@cache
def three_inputs():
    """The bias depends on the last input alone."""
    x = np.random.default_rng(2).random((40, 3))
    y = 1 + x @ [1, 2, 3] + 0.5 * np.sin(7 * x[:, 2]) + noise(0.05, 40)
    params = dict.fromkeys("abcd", (-5, 5))
    bias = oc.Bias(lengthscale=[2, 2, 0.3], sd=0.5)
    return oc.calibrate("a + b*x1 + c*x2 + d*x3", x, y, params, bias=bias, loss=oc.Loss(over="data"), **QUICK)


@cache
def no_inputs():
    def model(a, b):
        return {f"v{k}": (a + b * k) * 10**k for k in range(5)}

    y = {name: [value + 0.2 * np.sin(3 * k) * 10**k] for k, (name, value) in enumerate(model(1, 2).items())}
    sds = {f"v{k}": 0.1 * 10**k for k in range(5)}
    return oc.calibrate(model, None, y, {"a": (-5, 5), "b": stats.norm(2, 1)}, noise_sd=sds, **QUICK)


@cache
def text_input():
    def model(x, k):
        return k * (1 + np.searchsorted(list("abcd"), x["part"]))

    y = np.repeat([1, 2.3, 2.8, 4.4], 5) + noise(0.1, 20)
    return oc.calibrate(model, {"part": np.repeat(list("abcd"), 5)}, y, {"k": (0, 3)}, **QUICK)


@cache
def driven():
    """With no clock among the inputs, rows of equal drive differ only in their history."""

    def lag(x, gain):
        return lfilter([gain * 0.2], [1, -0.8], x["drive"])

    x = {"drive": np.repeat([1.0, -1, 1], 20)}
    return oc.calibrate(lag, x, lag(x, 2) + noise(0.05, 60), {"gain": (0, 5)}, drivers="drive", **QUICK)


@cache
def emulated():
    x, t = np.linspace(0, 1, 15), np.linspace(2, 6, 12)
    runs = oc.Runs(x, {"t": t}, np.sin(t[:, None] / 4) * 4.5 * x)
    return oc.calibrate(runs, x, reality(x) + noise(0.1, 15), {"t": (2, 6)}, **QUICK)
