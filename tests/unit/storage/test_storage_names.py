"""Saved variable names against the netCDF C library."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st

import orthocal as oc
from orthocal.storage.names import assign_legal_names

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.text(max_size=4) | st.text("a_ /.%\x00\u0301", max_size=3), unique=True, max_size=8))
@example(["% load", "_% load", "row", "row_", "", ".", "a ", "a", "_nc4_non_coord_a", "é", "e\u0301"])
@example(["é" * 200 + "a", "é" * 200 + "b", "é" * 200 + "c", "\u037e", "\u1fef", "\ud800", "a" * 239 + " b"])
def test_the_c_library_accepts_every_assigned_name_unchanged(names):
    legal_names = list(assign_legal_names(names, reserved=["row"]).values())
    assert len({*legal_names, "row"}) == len(names) + 1
    dataset = netCDF4.Dataset("names.nc", "w", memory=1)
    for name in legal_names:
        dataset.createVariable(name, "f8")
    with netCDF4.Dataset("names.nc", memory=dataset.close()) as reopened:
        assert sorted(reopened.variables) == sorted(legal_names)


def test_a_legal_name_has_priority_over_a_renamed_one():
    assert assign_legal_names(["-dP", "_-dP"], reserved=[]) == {"-dP": "_-dP_", "_-dP": "_-dP"}


def test_the_c_library_rewrites_a_saved_fit_and_load_restores_the_names(tmp_path):
    load = np.linspace(1, 2, 8)
    x = {"% load": load, "(bar)": np.array(["low", "high"] * 4), "is_wet": load > 1.5}
    y = {"-dP": 2 * load + np.cos(9 * load) / 20, "#cycles": load + np.sin(9 * load) / 20}

    def predict_outputs(x, a):
        return {"-dP": 2 * a * x["% load"], "#cycles": a * x["% load"]}

    fit = oc.calibrate(predict_outputs, x, y, {"a": (0, 2)}, bias="none", ess=50, seed=1)
    fit.save(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc", engine="netcdf4") as tree:
        tree.to_netcdf(tmp_path / "copy.nc", engine="netcdf4")
        np.testing.assert_array_equal(tree["observed_data/_-dP"], y["-dP"])
        assert tree["constant_data/_% load"].attrs["long_name"] == "% load"
    for name in ("fit.nc", "copy.nc"):
        loaded = oc.load(tmp_path / name)
        assert (loaded.record.input_space.names, list(loaded.predict())) == (tuple(x), list(y))
