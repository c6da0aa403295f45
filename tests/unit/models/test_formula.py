import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthocal.errors import InputError
from orthocal.models.formula import Formula, list_formula_names


def evaluate_formula(text, **values):
    return Formula(text, list(values), [])(values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2*x^2", 18),
        ("-x^2", -9),
        ("2^x^2", 512),
        ("x^-1", 1 / 3),
        ("x² − 1", 8),
        ("1e-1*x + .5 + 007", 7.8),
        ("np.sqrt(x) * math.pi", math.sqrt(3) * math.pi),
        ("ln(e^x) + log10(100)", 5),
        ("erf(x/3) + gamma(x)", math.erf(1) + 2),
        ("atan(x) - arctan2(x, 1)", 0),
        ("max(1, x, 2) + min(x, 0)", 3),
        ("(x > 1) + (x > 2)", 2),
        ("x > 1 & x < 2", 0),
        ("1 < x < 2", 0),
        ("where(x >= 3 or x < 0, 10, 20)", 10),
        ("1 if not x == 3 else\n 2", 2),
        ("9**9**9", math.inf),
        ("1/(x - 3)", math.inf),
        ("(-8)^0.5", math.nan),
    ],
)
def test_formula_evaluates_to_expected_evaluate_formula(text, expected):
    assert evaluate_formula(text, x=3) == pytest.approx(expected, nan_ok=True)


def test_variable_names_may_shadow_keywords_and_functions():
    assert (
        evaluate_formula("lambda * gamma(gamma) + e + in", **{"lambda": 2, "gamma": 4, "e": 1, "in": 5}) == 18
    )
    assert evaluate_formula("µ + `fall time (s)`^2", **{"µ": 1, "fall time (s)": 3}) == 10


def test_names_in_order_of_appearance():
    assert list_formula_names("b*exp(-a*x) + pi*b + e + `t 2`") == ["b", "a", "x", "t 2"]
    assert list_formula_names("a if b else e", known_names=["e"]) == ["a", "b", "e"]
    assert Formula("a*x", ["x", "z"], ["a", "b"]).names == {"a", "x"}


def test_broadcasts_over_parameters_even_where_a_name_is_unused():
    x, a = np.arange(3.0), np.array([[1.0], [2.0]])
    assert evaluate_formula("a*x", x=x, a=a).tolist() == [[0, 1, 2], [0, 2, 4]]
    assert evaluate_formula("a", x=x, a=a).tolist() == [[1, 1, 1], [2, 2, 2]]
    assert not np.shares_memory(evaluate_formula("x", x=x), x)


@pytest.mark.parametrize("dtype", [str, object])
def test_text_valued_input(dtype):
    ball = np.array(["golf", "a^b", "golf"], dtype=dtype)
    assert evaluate_formula("where(ball == 'a^b', 1, 2) + 10*(\"golf\" != ball)", ball=ball).tolist() == [
        2,
        11,
        2,
    ]
    with pytest.raises(InputError, match="holds text"):
        evaluate_formula("2*ball", ball=ball)


def test_formula_round_trips_through_pickle():
    assert pickle.loads(pickle.dumps(Formula("a*x", ["x"], ["a"])))({"x": 2, "a": 3}) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2*heigth", "Did you mean 'height'"),
        ("sqr(height)", "Did you mean 'sqrt'"),
        ("height(1 + 2)", r"write height\*"),
        ("2 height", "lacks an operator"),
        ("", "incomplete"),
        ("t = height", "right-hand side"),
        ("sqrt(height", "opens 1 brackets and closes 0"),
        ("1,5*height", "decimals with a point"),
        ("log(height, 2)", "takes 1"),
        ("height == 'a'", "holds numbers"),
        ("height + 'a'", "can only follow"),
        ("height.real", "character 7"),
        ("height[0]", "round brackets"),
        ("open('file')", "not a supported function"),
        ("max(*height, 1)", "not plain arithmetic"),
        ("1+" * 6000 + "1", "limit is 10,000"),
        ("-" * 9000 + "1", "nests over"),
        ("(" * 300 + "1" + ")" * 300, "nests over"),
        ("1+" * 300 + "1", "nests over"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_formula_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        evaluate_formula(text, height=1.0)


def test_nested_comparison_chains_evaluate_each_operand_once():
    # Evaluating the middle operand twice would take 2**90 operations.
    text = "(0<" * 90 + "x" + "<9)" * 90
    assert evaluate_formula(text, x=np.array([-1, 3, 10])).tolist() == [0, 1, 0]
    assert evaluate_formula("1 < x <= 3 != 4", x=np.arange(5)).tolist() == [0, 0, 1, 1, 0]


def test_nesting_up_to_the_limit():
    assert evaluate_formula("-" * 200 + "x", x=1) == 1


@given(st.lists(st.sampled_from([*"x2.+-*/^(),<'` ", "exp", "if", "else", "not", "=="]), max_size=9))
def test_any_text_is_a_number_or_an_input_error(tokens):
    try:
        result = evaluate_formula("".join(tokens), x=1.5)
    except InputError:
        return
    assert result.shape == ()
