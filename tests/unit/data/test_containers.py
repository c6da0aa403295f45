"""Indices, masks, units and complex values are honoured or refused at every entry point."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pint
import polars as pl
import pytest
import xarray as xr
from scipy import stats

import orthocal as oc

X = np.linspace(0.5, 5, 20)
Y = 2 * X + np.random.default_rng(1).normal(0, 0.01, 20)
FRAME = pd.DataFrame({"x": X, "y": Y, "sd": 0.01 + X / 100, "slope": X})
REVERSED = FRAME[::-1]
IS_ROW_3 = np.arange(20) == 3
METRE = pint.UnitRegistry().m


class UnitArray(np.ndarray):
    """An ndarray subclass with a `unit`, which is how astropy represents quantities."""

    unit = "m"


def compute_line(x, slope):
    return slope * x


def calibrate_line(**changes):
    defaults = {"model": compute_line, "x": X, "y": Y, "params": {"slope": (1, 3)}, "ess": 100, "seed": 1}
    return oc.calibrate(**defaults | changes)


def create_data_array(series, **attributes):
    return xr.DataArray(series.to_numpy(), {"row": series.index}, attrs=attributes)


@pytest.fixture(scope="module")
def fit():
    return calibrate_line(x=create_data_array(FRAME.x, units="m"), y=FRAME.y)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": FRAME.x, "y": REVERSED.y}, "different indices"),
        ({"x": FRAME.x.drop(19), "y": FRAME.y.drop(0)}, "different indices"),
        ({"x": FRAME[["x"]], "y": {"y": REVERSED.y}}, "different indices"),
        ({"x": {"a": FRAME.x, "b": REVERSED.x}}, "column 'a' and x column 'b'"),
        ({"y": FRAME.y, "noise_sd": REVERSED.sd}, "noise_sd have different indices"),
        ({"x": create_data_array(FRAME.x), "y": create_data_array(REVERSED.y)}, "different indices"),
        ({"loss": oc.Loss(oc.Points(FRAME.x, REVERSED.sd))}, "Points.weights have different indices"),
        ({"x": FRAME[["x"]], "model": lambda x, slope: slope * x.x[::-1]}, "different order"),
        ({"x": np.ma.array(X, mask=IS_ROW_3)[:, None]}, "row 3 is nan"),
        ({"x": {"x": X, "rig": np.ma.array(["a", "b"] * 10, mask=IS_ROW_3)}}, "row 3 is None"),
        ({"x": list(np.ma.array(X, mask=IS_ROW_3))}, "row 3 is nan"),
        ({"noise_sd": np.ma.array(X, mask=IS_ROW_3)}, "noise_sd row 3 is nan"),
        ({"model": lambda x, slope: np.ma.masked_greater(x, 4.9) * slope}, "returned nan.*x=5"),
        ({"x": X * METRE}, r"x is a quantity with units \(meter\)"),
        ({"x": [value * METRE for value in X]}, "quantity with units"),
        ({"x": {"x": X.view(UnitArray)}}, "quantity with units"),
        ({"y": xr.DataArray(Y * METRE)}, "y is a quantity"),
        ({"noise_sd": 0.01 * METRE}, "noise_sd is a quantity"),
        ({"params": {"slope": (1 * METRE, 3 * METRE)}}, r"params\['slope'\] is a quantity"),
        ({"params": {"slope": (1, 3), "offset": 2 * METRE}}, r"params\['offset'\] is a quantity"),
        ({"loss": oc.Loss((1 * METRE, 3 * METRE))}, "over is a quantity"),
        ({"loss": oc.Loss(oc.Levels(X * METRE))}, "Levels is a quantity"),
        ({"loss": oc.Loss(order=1, length=1 * METRE)}, "length is a quantity"),
        ({"model": lambda x, slope: slope * x * METRE}, "model's return value is a quantity"),
        ({"jacobian": lambda x, slope: {"slope": x * METRE}}, "jacobian's return value is a quantity"),
        (
            {"y": create_data_array(FRAME.y, units="s"), "noise_sd": create_data_array(FRAME.sd, units="ms")},
            "noise_sd is in 'ms'",
        ),
        ({"model": lambda x, slope: slope * x + 0.1j}, "complex.*np.abs"),
        ({"model": lambda x, slope: x * np.emath.sqrt(slope - 1.2)}, "complex"),
        ({"jacobian": lambda x, slope: {"slope": x + 1j}}, "jacobian returned complex"),
        ({"y": np.array(list(Y + 1j), dtype=object)}, "complex"),
        ({"x": pd.Series([pd.NA, *X[1:]], dtype=object)}, "row 0 is nan.*fill it in"),
        ({"x": pl.DataFrame({"x": X}).lazy()}, r"x is a LazyFrame.*collect\(\)"),
        ({"y": pl.DataFrame({"y": Y}).lazy()}, r"y is a LazyFrame.*collect\(\)"),
        ({"noise_sd": stats.poisson(2)}, "noise_sd is not a continuous distribution"),
        ({"noise_sd": {"y": stats.norm(-2, 1)}}, "noise_sd is norm.*mostly negative"),
    ],
)
def test_calibrate_names_the_cause(changes, message):
    with pytest.raises(oc.InputError, match=message):
        calibrate_line(**changes)


@pytest.mark.parametrize(
    "y",
    [
        np.ma.array(np.where(IS_ROW_3, 999, Y), mask=IS_ROW_3),
        pd.Series(Y, dtype=object).mask(IS_ROW_3, pd.NA),
        pd.Series(Y, dtype="Float64").mask(IS_ROW_3),
        pl.Series("y", Y).scatter(3, None),
    ],
)
def test_missing_measurements_are_skipped(y):
    values = calibrate_line(y=y, bias="none").record.outputs[0].measured.values
    np.testing.assert_array_equal(values, np.where(IS_ROW_3, np.nan, Y))


def test_imaginary_rounding_error_is_accepted():
    fit = calibrate_line(model=lambda x, slope: np.fft.ifft(np.fft.fft(slope * x)), bias="none")
    assert fit.draws["slope"].mean() == pytest.approx(2, abs=0.005)


def test_a_series_of_settings_is_matched_by_name():
    noise_sd = pd.Series({"b": 0.2, "a": 0.1})
    fit = calibrate_line(
        model={"a": "slope*x", "b": "slope*x"}, y={"a": Y, "b": Y}, noise_sd=noise_sd, bias="none"
    )
    assert [output.measured.noise.known_sd for output in fit.record.outputs] == pytest.approx([0.1, 0.2])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X * METRE, "quantity with units"),
        (create_data_array(FRAME.x, units="cm"), "in 'cm', but the measured input is in 'm'"),
        (np.ma.array(X, mask=IS_ROW_3)[:, None], "row 3 is nan"),
        (pl.DataFrame({"x": X}).lazy(), "LazyFrame"),
    ],
)
def test_predict_names_the_cause(fit, x, message):
    with pytest.raises(oc.InputError, match=message):
        fit.predict(x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FRAME.x, FRAME[["slope"]], REVERSED.y), "different indices"),
        (({"x": FRAME.x, "slope": REVERSED.slope, "y": Y},), "different indices"),
        (
            (
                create_data_array(REVERSED.x),
                {"slope": X},
                xr.DataArray(np.outer(X, X), {"run": X, "row": FRAME.index}),
            ),
            "second axis",
        ),
        ((X * METRE, {"slope": X}, Y), "quantity with units"),
        ((X, {"slope": X}, Y + 1j), "complex"),
        ((np.ma.array(X, mask=IS_ROW_3), {"slope": X}, Y), "Row 4 .* no finite value"),
        ((X.astype("timedelta64[ns]"), {"slope": X}, Y), "durations"),
        ((pl.DataFrame({"x": X}).lazy(),), "LazyFrame"),
    ],
)
def test_runs_names_the_cause(arguments, message):
    with pytest.raises(oc.InputError, match=message):
        calibrate_line(model=oc.Runs(*arguments))


def test_a_masked_run_is_a_failed_run():
    runs = oc.Runs(X, {"slope": X[::-1]}, np.ma.array(Y, mask=IS_ROW_3))
    np.testing.assert_array_equal(runs.match_names({"x": X}, ["slope"], {}, ["y"]).is_failed, IS_ROW_3)


def test_design_refuses_units():
    with pytest.raises(oc.InputError, match="quantity with units"):
        oc.design({"slope": (1, 3)}, x=X * METRE, per_input=True)


def test_a_budget_refuses_complex_output():
    def compute_root(x, slope):
        return x * np.emath.sqrt(slope - 1.3)

    with (
        ThreadPoolExecutor(1) as executor,
        pytest.raises(oc.InputError, match=r"^The model returned complex"),
    ):
        calibrate_line(model=compute_root, budget=oc.Budget(16, journal=False), executor=executor)
