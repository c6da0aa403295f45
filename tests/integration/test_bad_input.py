import numpy as np
import pytest
from scipy import stats

import orthocal as oc
from benchmarks.problems import line

X = np.linspace(0.1, 1, 10)
Y = 3 * X + 0.1 * np.sin(40 * X)


def replace_row(values, row, value):
    return [value if index == row else element for index, element in enumerate(values)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[:9]}, "x has 10 rows but y has 9"),
        ({"x": replace_row(X, 3, np.nan)}, "x row 3 is nan.*fill it in"),
        ({"x": {"u": X, "v": replace_row(X, 2, np.inf)}}, "column 'v' row 2"),
        ({"x": {"u": X, "v": X[:4]}}, "'v' has 4"),
        ({"x": replace_row(X, 4, "n/a")}, "row 4 is 'n/a'"),
        ({"x": np.arange(10).astype("datetime64[s]")}, "dates"),
        ({"y": replace_row(Y, 5, np.inf)}, "y row 5 is infinite"),
        ({"y": replace_row(Y, 5, "high")}, "y row 5 is 'high'"),
        ({"y": Y * np.nan}, "no measurements"),
        ({"y": np.column_stack([Y, Y])}, "give a mapping"),
        ({"x": X[:2], "y": Y[:2]}, "Too few rows"),
        ({"x": [], "y": []}, "Too few rows"),
        ({"params": {"t": (6, 2)}}, r"params\['t'\] has reversed bounds"),
        ({"params": {"t": (0, np.inf)}}, "finite bounds"),
        ({"params": {"t": 3}}, "nothing to calibrate"),
        ({"params": {"t": stats.poisson(3)}}, "continuous distribution"),
        ({"params": {"t": stats.norm(0, -1)}}, "valid parameters"),
        ({"params": {"tt": (2, 6)}}, "'tt', which the model does not take. Did you mean 't'"),
        ({"params": [(2, 6)]}, "must map each parameter"),
        ({"model": lambda x, t, u: t * x}, "needs 'u'"),
        ({"model": lambda t, x: t * x}, "first argument must be the inputs"),
        ({"model": lambda x, t: t * np.ones((len(x), 2))}, r"returned shape \(10, 2\)"),
        ({"model": lambda x, t: t * X}, "one value for each|cannot be run"),
        ({"model": lambda x, t: None}, "returned None"),
        ({"model": lambda x, t: t * np.cumsum(x)}, "over='data'"),
        ({"model": "t * height"}, "height"),
        ({"model": 3}, "Give a function"),
        ({"bias": "orthogonl"}, "Did you mean 'orthogonal'"),
        ({"bias": oc.Bias(sd=-1)}, "positive"),
        ({"bias": oc.Bias(kernel="matern32"), "loss": oc.Loss(order=2)}, "smoother"),
        ({"loss": (0, 1)}, "Give a Loss"),
        ({"loss": oc.Loss((1, 0))}, "reversed"),
        ({"loss": oc.Loss({"z": (0, 1)})}, "'z', which is not an input"),
        ({"loss": oc.Loss(oc.Points([1, 2], [1, -1]))}, "not negative"),
        ({"noise_sd": 0}, "positive standard deviation"),
        ({"noise_sd": [0.1, 0.2]}, "2 values for 10 rows"),
        ({"drivers": "voltage"}, "no column of x"),
        ({"jacobian": lambda x, t: {"u": x}}, "jacobian"),
        ({"jacobian": lambda x, t: {"t": x**2}}, "jacobian.*'t'"),
        ({"ess": 0}, "ess is 0"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_invalid_arguments_raise_an_error_that_names_the_cause(changes, message):
    with pytest.raises(oc.InputError, match=message):
        oc.calibrate(**{"model": line, "x": X, "y": Y, "params": {"t": (2, 6)}} | changes)


def test_a_model_that_always_fails_is_reported_with_its_own_error():
    def raise_mesh_error(x, t):
        raise RuntimeError("mesh is inverted")

    with pytest.raises(oc.SimulatorError, match=r"at t=4\.\d+ it raised RuntimeError: mesh is inverted"):
        oc.calibrate(raise_mesh_error, X, Y, {"t": (2, 6)})


def test_an_interrupt_is_not_treated_as_a_failed_run():
    calls = []

    def raise_interrupt(x, t):
        calls.append(t)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return t * x

    with pytest.raises(KeyboardInterrupt):
        oc.calibrate(raise_interrupt, X, Y, {"t": (2, 6)})
    assert len(calls) == 20
