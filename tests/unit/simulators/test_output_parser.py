import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from orthocal.execution.base import OutputParseError, Request
from orthocal.simulators import dakota
from orthocal.simulators.output_parser import read_output
from orthocal.simulators.placeholders import fill_placeholders

NAN = np.nan


def parse_output(text, x=(1.0, 2.0, 3.0), outputs=("y",), receives_inputs=True, is_complete=True):
    request = Request({"x": np.array(x)} if x else {}, {"a": 1.0}, outputs)
    return np.squeeze(
        list(read_output(text, request, receives_inputs=receives_inputs, is_complete=is_complete).values())
    )


@pytest.mark.parametrize(
    "text",
    [
        "10\n20\n30",
        "10 20 30\n",
        "10, 20,\n30\n",
        "solver 2.1\r\n 1.0D+01\r\n 2.0d1\r\n 3E1\r\ntook 4 s\r\n",
        "1 10\n2 20\n3 30\n",
        "3,30\n1,10\n2,20\n",
        "y\n10\n20\n30\n",
        "# x y\n1 10\n2 20\n3 30\n",
        "computing y at 3 points\n10\n20\n30\n",
        "title\nstep;Y;x\n1;30,0;3\n2;20,0;2\n3;10,0;1\nDone in 2 s\n",
        "x,velocity\n1,10\n2,20\n3,30\n",
        "velocity\n10\n20\n30\n",
        "y = 10\ny = 20 m\nsteps: 4\ny: 30\n",
        "[10, 20, 30]",
        'starting\n{"y": [10, 20, 30], "steps": 4}\n',
        '{\n"speed": [\n10,\n20,\n30\n]\n}',
        '[{"x": 2, "y": 20}, {"x": 1, "y": 10}, {"x": 3, "y": 30}]',
    ],
)
def test_every_form_of_one_curve(text):
    assert_array_equal(parse_output(text), [10, 20, 30])


@pytest.mark.parametrize(
    "text",
    [
        "1 4\n2 5\n3 6\n",
        "1 2 3\n4 5 6\n",
        "v u\n4 1\n5 2\n6 3\n",
        "[[1, 4], [2, 5], [3, 6]]",
        "[[1, 2, 3], [4, 5, 6]]",
    ],
)
def test_every_form_of_two_outputs(text):
    assert_array_equal(parse_output(text, outputs=("u", "v")), [[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize("text", ["7", "y = 7", "x = 0.5\ny = 7\n", "0.5 7", '{"y": 7}', "x,y\n0.5,7\n"])
def test_every_form_of_one_value(text):
    assert parse_output(text, x=[0.5]) == 7


@pytest.mark.parametrize(
    "text",
    [
        "",
        "42\n",
        "10\n30\n",
        "1\n2\n3\n4\n",
        "10\n***\n30\n",
        "x,y\n7,1\n8,2\n9,3\n",
        '{"y": "high"}',
        "[" * 10**5,
    ],
    ids=range(8),
)
def test_garbage_gives_no_values(text):
    with pytest.raises(OutputParseError):
        parse_output(text)


@pytest.mark.parametrize(
    ("text", "is_complete", "expected"),
    [
        ("10\n20\n3", False, [10, 20, NAN]),
        ("x y\n1 10\nerror at step 2\n", False, [10, NAN, NAN]),
        ("x y\n1 10\n3 30\n", True, [10, NAN, 30]),
        ("10\n-nan\n30\n", True, [10, NAN, 30]),
        ("10\n-nan(ind)\n30\n", True, [10, NAN, 30]),
        ('{"y": [10, null, 30]}', True, [10, NAN, 30]),
    ],
)
def test_partial_curves_keep_their_values_on_the_right_rows(text, is_complete, expected):
    assert_array_equal(parse_output(text, is_complete=is_complete), expected)


def test_a_programs_own_grid_is_interpolated_and_not_extrapolated():
    assert_allclose(parse_output("x y\n0 0\n1.5 3\n2.5 4\n", receives_inputs=False), [2, 3.5, NAN])


@given(st.lists(st.floats(-1e3, 1e3), min_size=3, max_size=8), st.sampled_from(["g", ".2f", ".3e", ".17g"]))
def test_rounded_inputs_still_match(x, layout):
    text = "x,y\n" + "".join(f"{value:{layout}},{row}\n" for row, value in enumerate(x))
    assert_array_equal(parse_output(text, x=x), range(len(x)))


@given(st.text('0123456789.,-e \n[]{}"xy=:nan', max_size=40), st.booleans(), st.booleans())
def test_any_text_gives_a_curve_or_a_reason(text, receives_inputs, is_complete):
    try:
        values = parse_output(text, receives_inputs=receives_inputs, is_complete=is_complete)
    except OutputParseError:
        return
    assert values.shape == (3,)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_placeholder_keeps_every_digit(value):
    assert float(fill_placeholders("{a b}", {"a b": value})) == value


def test_the_dakota_parameters_file_is_laid_out_as_in_dakotas_manual():
    text = dakota.format_parameters(Request({}, {"x1": -1.2, "x2": 1.0}, ("obj_fn",)), False, 1)
    assert text.splitlines()[:9] == [
        "                                          2 variables",
        "                     -1.200000000000000e+00 x1",
        "                      1.000000000000000e+00 x2",
        "                                          1 functions",
        "                                          1 ASV_1:obj_fn",
        "                                          2 derivative_variables",
        "                                          1 DVV_1:x1",
        "                                          2 DVV_2:x2",
        "                                          0 analysis_components",
    ]


@pytest.mark.parametrize(
    "text", ["1\n2\n", "1 f1 2.0D0 f2", "2 y_2\n1 y_1\n", "1 y[0]\n2 y[1]\n[ 3 4 ]\n[[ 5 ]]"]
)
def test_dakota_results(text):
    request = Request({"x": np.array([5.0, 6.0])}, {}, ("y",))
    assert_array_equal(dakota.read_results(text, request)["y"], [1, 2])
