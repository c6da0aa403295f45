import csv
from datetime import timedelta

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthocal.errors import InputError
from orthocal.tables import Layout, read_table, write_table
from tests.support.table_variants import build_table_variants

HEADER = ["height_m", "ball", "time_s"]
ROWS = [
    [0.178, "golf", 0.27],
    [1.068, "balle légère", 0.312345678901234],
    [-2.5, "golf", 1.5e-7],
    [1234.5, "balle légère", 1500.0],
    [4.272, "golf", 1.125],
]
VARIANTS = build_table_variants(HEADER, ROWS)


@pytest.fixture
def read_columns(tmp_path):
    def read_columns(content, inputs=("x",), outputs=("y",), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = read_table(path, inputs, outputs, **options)
        return {name: column.tolist() for name, column in table.columns.items()}

    return read_columns


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_equals_the_clean_table(read_columns, variant):
    expected = {name: [row[index] for row in ROWS] for index, name in enumerate(HEADER)}
    assert read_columns(VARIANTS[variant], HEADER[:2], HEADER[2:]) == expected
    all_columns = read_columns(VARIANTS[variant], (), (), others=True)
    assert {name.lower(): column for name, column in all_columns.items() if name != "note"} == expected


@pytest.mark.parametrize(
    ("content", "y"),
    [
        ("x,y\n1,\n2,NA\n3,#N/A\n4, - \n5\n6,7", [np.nan] * 5 + [7]),
        ("x    z    y\n1    5\n2         6\n3    5    7", [np.nan, 6, 7]),
        ("   x     y   z\n 1.0  2.25   1\n12.0         1", [2.25, np.nan]),
        ('x,y\n1,"1,234.5"\n2,"2,000"', [1234.5, 2000]),
        ("x;y\n1;1.234,5\n2;2.000\n3;1\xa0234,5", [1234.5, 2000, 1234.5]),
        ("x;y\n0,5;1,234\n2;2,345", [1.234, 2.345]),
        ("x y\n1 1.5D+02\n2 −３", [150, -3]),
        ("X (m),Y [s]\n1,2", [2]),
        ('x,"y\n(s)"\n1,2\n3,4', [2, 4]),
        ("x (m)  y (s)  wind speed\n1  2  3", [2]),
        ("x,y,Y\n1,2,3", [2]),
        ("x,y\n1,2\n# rig moved\n3,4", [2, 4]),
        ('x,y,note\n1,2,"windy,\nwet"\n3,4,', [2, 4]),
        ("x,y\nm,1/s\n1,2\n3,4", [2, 4]),
        ("x;y;z\n6;1.201;20,5\n7;1.398;21,5", [1201, 1398]),
        ("x;y;z\n6;1.201;20.5", [1.201]),
        ("x;y;z\n6;1,201;20,5", [1.201]),
        ('x,y,z\n6,"1,201",20.5', [1201]),
        ("x;y\n6;1.201\n7;1.398.000", [1201, 1398000]),
        ("x,y\n6,998\n7,1.398", [998, 1.398]),
        ("x\ty\n6\t1.201", [1.201]),
        ("x,y\n1,10%\n2,12.3 %\n3,\n4,0", [0.1, 0.123, np.nan, 0]),
        ("x;y\n1;-12,5%", [-0.125]),
        ('"x" "y"\n"1" 10 1.1\n"2" 20 NA\n', [1.1, np.nan]),
        ('"x"\t"y"\n"3"\t"a b"\t1.1\n"7"\t"c"\t2.3\n', [1.1, 2.3]),
        ('"x","y"\n"1","2",\n"2","3",\n', [2, 3]),
        ("x,y,,,\n1,2,,,\n2,3,,Mean,2.5\n,,,SD,0.7", [2, 3]),
        (",,,x,y\nMean,2.5,,1,2\nSD,0.7,,2,3\nMax,3,,,", [2, 3]),
        ("x,y,\n1,2,windy\n2,3,", [2, 3]),
        ("y,the fall time\n\nx,y\n1,2", [2]),
    ],
)
def test_irregular_table_is_parsed(read_columns, content, y):
    np.testing.assert_array_equal(read_columns(content)["y"], y)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\n\nx,y\n1,2\n\n2,about 3", "row 6, column 'y' has 'about 3', which is not a number"),
        ("x,y\n1,failed\n2,3", "row 2, column 'y' has 'failed'"),
        ("x,y\n1 m,2 s\n2,3", "row 2, column 'x' has '1 m'"),
        ("x,y\ngolf,failed\ngolf,3", "row 2, column 'y'"),
        ("x,y\n1 m,2\n2 m,3", "row 2, column 'x' has '1 m'"),
        ("x,y\n2024-01-02,2\n2024-01-03,3", "row 2, column 'x' has '2024-01-02'"),
        ("x,y\n1,1_0", "row 2, column 'y'"),
        ("x,y\n1,10²", "row 2, column 'y'"),
        ("x,y\n1,2\n,3", "row 3, column 'x' has no value"),
        ("x,y\n1,2\n2,1e999", "row 3, column 'y' is infinite"),
        ("run,x,y\na,1,2\nb,2,3\nTotal:,3,5", "row 4, column 'run' has 'Total:'"),
        ("x,y\n1,2\n2,3\n3,5\n5,1\n11,11", "row 6, column 'x' is the sum"),
        ("x,y\n1,2\n2,3\n3,5\n5,1\n2.75,2.75", "row 6, column 'x' is the mean"),
        ("x,y\n1,5,2,5", "row 2 has 4 cells, but the header has 2"),
        ("x;y\n1;1,234\n2;2,345", "row 2, column 'y' has '1,234', which could be 1234 or 1.234"),
        ("x;y\n1;0.5\n2;2,345", "row 3, column 'y' has '2,345', which could be"),
        ("x\ty\n0,5\t1.500", "row 2, column 'y' has '1.500', which could be"),
        ("x;y\n6;1.201\n7;1.398", "row 2, column 'y' has '1.201', which could be 1201 or 1.201"),
        ("x\ty\n6\t998\n7\t1.398", "row 3, column 'y' has '1.398', which could be"),
        ("day;x;y;z\n15.03;6;1.201;20,5", "row 2, column 'y' has '1.201', which could be"),
        ("x;y\n0,5;1.25", "row 2, column 'y' has '1.25', but the decimal mark of this file is ','"),
        ("x,y,,\n1,2,3,4\n2,3,4,5", "row 2 has 3 in column 3, which follows 'y'.*replicates"),
        ("x,y,\n1,2,\n2,3,4", "row 3 has 4 in column 3"),
        ("x,y,Unnamed: 2\n1,2,3", "row 2 has 3 in column 3"),
        ("x,y,,z\n,first,second,\n1,2,3,4", "row 3 has 3 in column 3"),
        ("x y\n1 2 3\n2 3 4", "row 2 has 3 values"),
        ('"x" "y"\n"golf" 2 3', "row 2"),
        ("x,y\n1,10%\n2,20", "row 3, column 'y' has '20' among percentages"),
        ("x,y\n1d,1\n2d,2", "row 2, column 'x' has '1d'"),
        ("x,y\n1E-3s,1\n2E-3s,2", "row 2, column 'x' has '1E-3s'"),
        ("x,y\n10mm,1\n20mm,2", "row 2, column 'x' has '10mm'"),
        ("x,y\n1.5 m/s2,1\n2.5 m/s2,2", "row 2, column 'x' has '1.5 m/s2'"),
        ("x,y\ngolf,1\nNA,2", "row 3, column 'x' has the missing-value marker"),
        (",,x,y\n,,1,2\n,,2,3\nTotal,,3,5", "row 4, column '1' has 'Total'"),
        ("x,y,\n1,2,\n2,3,\n3,5,Total", "row 4, column '3' has 'Total'"),
        ("x;y\n1;0.5\n2;0,5", "row 3, column 'y' has '0,5', but the decimal mark"),
        ('x,y,note\n1,2,"\n3,4,"\n5,6,', "row 2 opens a quote"),
        ("x y z\n10 20 30\n100 200", "row 3 has 2 values that do not align"),
        ("x,y\nGolf,1\ngolf,2", "row 3, column 'x' has 'golf' where an earlier row has 'Golf'"),
        ("x,y,y\n1,2,3", "'y' in columns 2 and 3"),
        ("x,yy\n1,2", "no column 'y'. Did you mean 'yy'"),
        ("1,2\n3,4", "no (row of )?column"),
        ("x,y\n", "no rows below"),
        ("", "is empty"),
        (b"PK\x03\x04 cut short", "not a workbook"),
        (bytes(range(128, 255)) * 3 + b"\x00\xd8" * 9, "is not text"),
    ],
)
def test_invalid_table_raises_input_error(read_columns, content, message):
    with pytest.raises(InputError, match=message):
        read_columns(content)


@pytest.mark.parametrize("separator", [",", "\t", "  "])
def test_fast_parser_matches_general_parser(read_columns, separator):
    x, y = np.random.default_rng(0).normal(size=(2, 600)).tolist()
    lines = ["Title", f"y{separator}x", *(f"{b!r}{separator}{a!r}" for a, b in zip(x, y, strict=True))]
    for blank in ([], [""]):
        assert read_columns("\n".join([*lines[:9], *blank, *lines[9:]])) == {"x": x, "y": y}
        for last, message in [((1, "nan"), "has no value"), ((sum(y), sum(x)), "is the sum")]:
            with pytest.raises(InputError, match=f"row {603 + len(blank)}, column 'x' {message}"):
                read_columns("\n".join([*lines, *blank, separator.join(map(str, last))]))


def test_layout_resolves_ambiguity(read_columns):
    assert read_columns("x;y\n1;1,234", layout=Layout(decimal=","))["y"] == [1.234]
    assert read_columns("x;y\n1;1,234", layout=Layout(decimal="."))["y"] == [1234]
    assert read_columns("x,y\n01,1\n2b,2\nmax,3", layout=Layout(text=["x"]))["x"] == ["01", "2b", "max"]
    assert read_columns("x,y\nмяч,1".encode("cp1251"), layout=Layout(encoding="cp1251"))["x"] == ["мяч"]


@pytest.mark.parametrize(
    "cell",
    [
        *("01-Mar-2024", "1. März 2024", "Mar 1, 2024", "Mar-24", "1-Mar", "Fri 1/3/24", "01MAR2024"),
        *("2024-01", "01/2024", "2024Q1", "2024-W05", "2024-03-01T12:00:00Z", "2024年3月1日"),
        *("1:30 PM", "3pm", "0 days 00:01:00", "1 day, 0:00:00", "PT1M30S", "1h30m", "13h30"),
        *("2024_03_01", "20240301_1200", "20240301T1200"),
    ],
)
def test_dates_and_times_are_labels_only_when_declared(read_columns, cell):
    content = f"x;y\n{cell};1\n{cell};2"
    with pytest.raises(InputError, match=r"row 2, column 'x' .* a date, time or duration. Convert"):
        read_columns(content)
    assert read_columns(content, layout=Layout(text=["x"]))["x"] == [cell, cell]


@pytest.mark.parametrize(
    "cell", ["#REF!", "#DIV/0!", "#NAME?", "#N/A", "#WERT!", "#¡REF!", "####", "Err:502"]
)
def test_spreadsheet_errors_are_never_labels_or_units(read_columns, cell):
    for layout in (Layout(), Layout(text=["x"])):
        with pytest.raises(InputError, match=r"row 3, column 'x' .* a spreadsheet error"):
            read_columns(f"x,y\ngolf,1\n{cell},2", layout=layout)
    with pytest.raises(InputError, match="row 2, column 'x'"):
        read_columns(f"x,y\n{cell},{cell}\n1,2")


def test_program_output_has_a_decimal_point_by_default(read_columns):
    assert read_columns("x;y\n1;998\n2;1.201", by_program=True)["y"] == [998, 1.201]
    assert read_columns("x;y\n0,5;998\n2;1.201", by_program=True)["y"] == [998, 1201]


def test_labels_may_contain_digits(read_columns):
    labels = ["316L", "6061-T6", "Ti-6Al-4V", "run 2", "Mark 2", "#3", "Na", "none", "May", "A1", "1d"]
    assert read_columns("x,y\n" + "".join(f"{label},1\n" for label in labels))["x"] == labels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["x", "µ", "°C", "€"])
def test_encoding_is_inferred_or_specified(read_columns, encoding, name):
    content = f'{name},y\n"±é, ²",1'.encode(encoding)
    for layout in (Layout(), Layout(encoding=encoding)):
        assert read_columns(content, [name], layout=layout) == {name: ["±é, ²"], "y": [1]}


@pytest.mark.parametrize("encoding", ["ascii", "no-such-codec", "hex"])
def test_invalid_encoding_is_named(read_columns, encoding):
    with pytest.raises(InputError, match=f"encoding='{encoding}'"):
        read_columns("x,y\né,1", layout=Layout(encoding=encoding))


def test_fast_parser_rejects_ambiguous_numbers_and_replicates(read_columns):
    with pytest.raises(InputError, match=r"row 1002, column 'x' has '1\.000'"):
        read_columns("x;y\n" + "".join(f"{index:,};7\n".replace(",", ".") for index in range(1100)))
    with pytest.raises(InputError, match="replicates"):
        read_columns("x,y,\n" + "1,2,3\n" * 600)


@given(
    values=st.lists(st.integers(-(10**7), 10**7), min_size=1, max_size=5),
    locale=st.sampled_from([(",", ".", ","), (";", ",", "."), (";", ",", " "), (";", ".", "'")]),
)
def test_unrequested_column_determines_decimal_mark(tmp_path_factory, values, locale):
    separator, decimal, group_separator = locale
    rows = [
        f'"{format(value, "_").replace("_", group_separator)}"{separator}20{decimal}5' for value in values
    ]
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_text("\n".join([f"y{separator}z", *rows]))
    assert read_table(path, [], ["y"]).columns["y"].tolist() == values


def test_workbook_rejects_merged_replicates_and_durations(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["t", "x", "y"], [timedelta(days=2), 1, 2, 3], [timedelta(days=3), 2, 3, 4]):
        workbook.active.append(row)
    workbook.active.merge_cells("C1:D1")
    workbook.save(path := tmp_path / "workbook.xlsx")
    with pytest.raises(InputError, match="replicates of 'y'"):
        read_table(path, ["x"], ["y"])
    with pytest.raises(InputError, match=r"row 2, column 't' .* a date, time or duration"):
        read_table(path, ["t"], ["x"])


def test_workbook_sheet_selection_errors_and_size_limit(tmp_path):
    workbook = openpyxl.Workbook()
    for name, y in (("Monday", 1.234), ("Tuesday", 2.345)):
        sheet = workbook.create_sheet(name)
        sheet.append(["x", "y"])
        sheet.append(["0,5", y])
    workbook.save(path := tmp_path / "workbook.xlsx")
    with pytest.raises(InputError, match="several sheets: 'Monday', 'Tuesday'"):
        read_table(path, ["x"], ["y"])
    columns = read_table(path, ["x"], ["y"], layout=Layout(sheet="Tuesday", decimal=",")).columns
    assert (columns["x"][0], columns["y"][0]) == (0.5, 2.345)
    sheet.append([1, "#DIV/0!"])
    workbook.save(path)
    with pytest.raises(InputError, match="row 3, column 'y' has '#DIV/0!'"):
        read_table(path, ["x"], ["y"], layout=Layout(sheet="Tuesday"))
    sheet["XFD1000000"] = "stray"
    sheet.calculate_dimension = lambda: "A1:XFD1000000"
    workbook.save(path)
    with pytest.raises(InputError, match="reaches cell XFD1000000"):
        read_table(path, ["x"], ["y"])


def test_optional_and_other_columns(read_columns):
    content = "run,a,0.1,0.2,note\n1,5,6,,ok\n2,5,7,8,"
    assert list(read_columns(content, ["a"], [], optional=["b", "run"])) == ["a", "run"]
    assert list(read_columns(content, ["a"], [], others=True)) == ["a", "run", "0.1", "0.2"]


def test_written_text_never_starts_a_formula(tmp_path):
    labels = ["=1+1", "+a", "-b", "@c", " =d", "a;=1", "'=e"]
    write_table(path := tmp_path / "out.csv", {"=name": labels, "y": [-1.5] * 7})
    for separator in ",;":
        cells = [
            cell for row in csv.reader(path.read_text().splitlines(), delimiter=separator) for cell in row
        ]
        assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@")) and cell != "-1.5"] == []
    assert read_table(path, ["=name"]).columns["=name"].tolist() == [label.strip() for label in labels]


@given(
    rows=st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.floats()), min_size=1),
    suffix=st.sampled_from([".csv", ".tsv"]),
)
def test_written_numbers_round_trip(tmp_path_factory, rows, suffix):
    x, y = np.array(rows).T
    write_table(path := tmp_path_factory.mktemp("table") / f"out{suffix}", {"µ": x, "y": y})
    columns = read_table(path, ["µ"], ["y"], by_program=True).columns
    np.testing.assert_array_equal([columns["µ"], columns["y"]], [x, y])
