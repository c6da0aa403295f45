import numpy as np
import pytest

import orthocal as oc
from orthocal.cli.flags import Flags, open_study
from orthocal.cli.prediction_table import read_prediction_inputs
from orthocal.tables import Layout, read_table
from orthocal.tables.units import validate_units

MEASUREMENTS = "Height (m),Time (s),sd (ms)\n1,2.1,100\n2,3.9,100\n3,6.2,100\n4,7.9,100\n6,12.0,100\n"
RUN_ROWS = "".join(f"{a},{height},{a * height}\n" for a in (1, 2, 3) for height in (1, 3, 6))


def create_study(directory, model="formula = 'a*Height'", data="", loss="", **files):
    for name, content in {"data": MEASUREMENTS, **files}.items():
        (directory / f"{name}.csv").write_text(content, encoding="utf-8")
    (directory / "study.toml").write_text(
        f"seed = 1\ness = 100\n[data]\nfile = 'data.csv'\nx = 'Height'\ny = 'Time'\n{data}\n"
        f"[model]\n{model}\n[parameters]\na = [1, 3]\n[bias]\nkind = 'none'\n[loss]\n{loss}\n"
    )
    return open_study(directory / "study.toml", Flags())


@pytest.mark.parametrize(
    ("content", "expected_unit"),
    [
        ("x (m)\n1", "m"),
        ("X [m/s²]\n1", "m/s²"),
        ("x (W/(m K))\n1", "W/(m K)"),
        ("x\n[ft]\n1", "ft"),
        ("x\nft\n1", "ft"),
        ("x (m)\ndrop height\n1", "m"),
        ("x (%)\n10", "%"),
        ("x (%)\n10%", "fraction"),
        ("x\n1", None),
    ],
)
def test_unit_is_read_from_heading_unit_row_or_cells(tmp_path, content, expected_unit):
    (tmp_path / "table.csv").write_text(content, encoding="utf-8")
    assert read_table(tmp_path / "table.csv", ["x"]).units.get("x") == expected_unit


def test_unit_comparison_ignores_notation_but_not_case():
    for unit, other_unit in [("m/s²", "m / s^2"), ("µm", "um"), ("°C", "degC"), ("N·m", "N m")]:
        validate_units({"x": unit}, "a", {"x": other_unit}, "b")
    for unit, other_unit in [("mPa", "MPa"), ("m/s", "ms"), ("°C", "°F"), ("°", "rad")]:
        with pytest.raises(oc.InputError, match="has the unit"):
            validate_units({"x": unit}, "a", {"x": other_unit}, "b")


def test_saved_fit_rejects_prediction_inputs_in_another_unit(tmp_path):
    study = create_study(tmp_path)
    study.attach_units(oc.calibrate(**study.build_arguments())).save(tmp_path / "fit.nc")
    space = oc.load(tmp_path / "fit.nc").record.input_space
    path = tmp_path / "new.csv"
    for heading in ("height [m]", "Height", "Height\nm"):
        path.write_text(f"{heading}\n3\n")
        np.testing.assert_equal(read_prediction_inputs(space, path, [], Layout()), {"Height": [3]})
    for heading in ("Height (ft)", "Height\nft"):
        path.write_text(f"{heading}\n3\n")
        with pytest.raises(oc.InputError, match="'Height' has the unit 'ft', which differs from 'm'"):
            read_prediction_inputs(space, path, [], Layout())


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ({"model": "runs = 'runs.csv'", "runs": "a,Height (ft),Time (s)\n" + RUN_ROWS}, "ft"),
        ({"model": "runs = 'runs.csv'", "runs": "a,Height (m),Time (ms)\n" + RUN_ROWS}, "ms"),
        (
            {
                "model": "runs = 'runs*.csv'",
                "runs1": "a (s/m),Height,Time\n" + RUN_ROWS,
                "runs2": "a (s/ft),Height,Time\n" + RUN_ROWS,
            },
            "s/ft",
        ),
        ({"loss": "points = 'points.csv'", "points": "Height (cm)\n100\n200\n"}, "cm"),
        ({"data": "noise_sd = 'sd'"}, "ms"),
    ],
)
def test_study_rejects_conflicting_units(tmp_path, options, unit):
    with pytest.raises(oc.InputError, match=f"has the unit '{unit}'"):
        create_study(tmp_path, **options).build_arguments()


def test_scale_converts_the_unit_of_a_run_output(tmp_path):
    study = create_study(
        tmp_path, "runs = 'runs.csv'\nscale = 0.001", runs="a,Height (m),Time (ms)\n" + RUN_ROWS
    )
    table = study.build_arguments()["model"].match_names(
        {"Height": np.array([1.0, 3.0])}, ["a"], {}, ["Time"]
    )
    assert table.outputs["Time"].max() == pytest.approx(0.018)
