"""Tables of runs: the forms that they come in, and the mistakes in them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthocal.acquisition.budget import Budget
from orthocal.emulation.axes import Axis
from orthocal.emulation.emulators.multi_output import Emulator
from orthocal.emulation.runs.specification import Runs
from orthocal.errors import InputError

GRID, RATES = np.linspace(0, 3, 7), np.linspace(0.5, 2, 9)
CURVES = np.exp(-np.outer(RATES, GRID))


def match_names(runs, inputs=None, free=("t",), fixed=None, outputs=("y",)):
    return runs.match_names({"x": GRID} if inputs is None else inputs, free, fixed or {}, outputs)


def build_long_table():
    return pd.DataFrame({"x": np.tile(GRID, 9), "t": np.repeat(RATES, 7), "y": CURVES.ravel()})


@given(st.permutations(range(63)))
def test_a_long_table_in_any_order_is_the_same_curves(order):
    table = match_names(Runs(build_long_table().iloc[order].assign(run=range(63))))
    assert np.array_equal(table.outputs["y"], CURVES)
    assert np.array_equal(table.inputs["x"], GRID)
    assert table.ignored_columns == ("run",)


def test_scattered_rows_stay_scattered_even_at_two_levels():
    table = match_names(Runs(np.arange(9) % 2, {"t": RATES}, RATES))
    assert not table.has_curves
    assert len(table) == 9


def test_failed_and_partial_runs_are_counted():
    frame = build_long_table()
    frame.loc[:6, "y"] = np.nan
    frame.loc[13, "y"] = np.inf
    frame.loc[63] = np.nan
    table = match_names(Runs(frame.drop(index=[19, 20])))
    assert (table.is_failed.sum(), table.is_partial.sum(), table.unlocated_count) == (1, 2, 1)


def test_labels_that_were_read_as_numbers_match_text():
    runs = Runs({"rig": [1.0, 2.0] * 4, "t": RATES[:8], "y": ["0.5", "", None, 1, 2, 3, 4, 5]})
    table = match_names(runs, {"rig": np.array(["1", "2"])})
    assert list(table.inputs["rig"]) == ["1", "2"] * 4
    assert table.is_failed.sum() == 2


def test_later_changes_to_the_arrays_do_not_reach_the_runs():
    values = CURVES.copy()
    runs = Runs(GRID, {"t": RATES}, values)
    values[:] = 0
    assert np.array_equal(match_names(runs).outputs["y"], CURVES)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Runs("runs.csv"), "read it first"),
        (lambda: Runs(GRID, {"t": RATES}), "all of Runs"),
        (lambda: Runs(GRID, RATES, CURVES), "mapping or DataFrame"),
        (lambda: Runs(GRID, {"t": RATES}, CURVES.T), r"shape \(7, 9\).*must be \(9, 7\)"),
        (lambda: Runs(None, {"t": RATES}, CURVES), "several outputs as a mapping"),
        (lambda: Runs(GRID, {"t": RATES[:2]}, [[1, 2], [1]]), "Pad curves"),
        (lambda: Runs({"t": RATES, "y": GRID}), "one length"),
        (lambda: Runs({"t": [], "y": []}), "at least one row"),
        (
            lambda: match_names(Runs(build_long_table().rename(columns={"t": "tt"}))),
            "parameter 't'. Did you mean 'tt'",
        ),
        (lambda: match_names(Runs(GRID, {"t": RATES, "u": RATES}, CURVES)), "vary the parameter 'u'"),
        (lambda: match_names(Runs(None, {"t": RATES}, RATES)), "0 input"),
        (lambda: match_names(Runs(RATES, {"t": [np.nan, *RATES[1:]]}, RATES)), "Row 1 .* 't'"),
        (lambda: match_names(Runs([np.nan, *GRID[1:]], {"t": RATES}, CURVES)), "Row 1 of the runs' grid"),
        (lambda: match_names(Runs({"x": [1, 2], "t": [1, 2], "y": [1, "crash"]})), "Row 2 .*'crash'"),
        (lambda: Emulator.from_table(match_names(Runs(GRID, {"t": RATES[:3]}, CURVES[:3]))), "Only 3"),
        (lambda: Emulator.from_table(match_names(Runs(GRID, {"t": RATES}, CURVES * np.nan))), "Only 0"),
        (
            lambda: Emulator.from_table(
                match_names(Runs(np.arange(6e3), {"t": np.arange(6e3)}, np.ones(6000)))
            ),
            "at most",
        ),
        (
            lambda: Axis.from_values("rig", np.array(["a", "b"])).to_unit(np.array(["c"])),
            "No run has rig = 'c'",
        ),
        (lambda: Budget(2), "from 4 to"),
        (lambda: Budget(20.5), "whole number"),
        (lambda: Budget(20, batch=0), "batch"),
        (lambda: Budget(20, timeout=-1), "timeout"),
        (lambda: Budget(20, journal=True), "journal"),
        (lambda: Budget(20, start="runs.csv"), "oc.Runs"),
    ],
)
def test_invalid_runs_raise_input_error(construct, message):
    with pytest.raises(InputError, match=message):
        construct()


def test_runs_that_are_spread_by_decade_are_emulated_in_the_logarithm():
    assert Axis.from_values("k", np.geomspace(1e-3, 1e3, 20)).is_logarithmic
    assert not Axis.from_values("k", np.linspace(1e-3, 1e3, 20)).is_logarithmic
