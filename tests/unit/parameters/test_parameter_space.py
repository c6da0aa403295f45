"""`ParameterSpace`, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

from orthocal.errors import InputError
from orthocal.parameters.space import MAX_PARAMETER_COUNT, parse_params

DISTRIBUTIONS = [stats.norm(3, 2), stats.lognorm(1.5, scale=4), stats.loguniform(1e-3, 10), stats.beta(2, 5)]
PRIORS = [((2, 6), stats.uniform(2, 4)), *((distribution, distribution) for distribution in DISTRIBUTIONS)]
PROBABILITIES = np.linspace(0.01, 0.99, 9)[:, None]


@pytest.mark.parametrize(("prior", "distribution"), PRIORS)
def test_standardised_coordinates_preserve_quantiles(prior, distribution):
    space = parse_params({"a": prior})
    points = space.transform_unit_cube(PROBABILITIES)
    assert space.to_physical(points) == pytest.approx(distribution.ppf(PROBABILITIES))
    assert 0.5 < np.ptp(points) < 2


@pytest.mark.parametrize(("prior", "distribution"), PRIORS)
def test_log_prior_is_the_derivative_of_the_distribution_function(prior, distribution):
    space = parse_params({"a": prior})
    points = space.transform_unit_cube(PROBABILITIES)
    upper, lower = (distribution.cdf(space.to_physical(points + step))[:, 0] for step in (1e-6, -1e-6))
    assert np.ptp(space.compute_log_prior(points) - np.log(upper - lower)) < 1e-6


def test_extended_limits_have_density_but_physical_values_stay_in_the_support():
    space = parse_params({"a": (2, 6)})
    extended = space.replace_limits(2 * space.limits)
    points = np.array([[0.0], [0.75], [1.25]])
    assert space.compute_log_prior(points).tolist() == [0, -np.inf, -np.inf]
    assert extended.compute_log_prior(points).tolist() == [0, 0, -np.inf]
    assert extended.to_physical(points)[:, 0].tolist() == [4, 6, 6]
    assert extended.is_extended
    assert not space.is_extended


def test_density_at_bounds_distinguishes_truncated_priors():
    space = parse_params({"a": (0, 1), "b": stats.norm(), "c": stats.beta(1, 3)})
    assert space.has_density_at_bounds().T.tolist() == [[True, True], [False, False], [True, False]]


def test_model_arguments_keep_their_order_and_types():
    space = parse_params({"steps": np.int64(3), "a": (0, 1), "is_damped": True})
    arguments = space.get_model_arguments(np.array([0.25]))
    assert space.names == ("a",)
    assert list(arguments.items()) == [("steps", 3), ("a", 0.25), ("is_damped", True)]
    assert [type(value) for value in arguments.values()] == [int, float, bool]


def test_latin_hypercube_has_one_point_in_each_stratum():
    space = parse_params({"a": (2, 6), "b": stats.norm(3, 2)})
    a, b = space.to_physical(space.sample_latin_hypercube(20, np.random.default_rng(0))).T
    for probabilities in (stats.uniform(2, 4).cdf(a), stats.norm(3, 2).cdf(b)):
        assert sorted((20 * probabilities).astype(int)) == list(range(20))


def test_latin_hypercube_covers_every_decade_of_a_wide_uniform_prior():
    space = parse_params({"a": (1e-4, 1)})
    values = space.to_physical(space.sample_latin_hypercube(100, np.random.default_rng(0)))
    assert np.unique(np.floor(np.log10(values))).tolist() == [-4, -3, -2, -1]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([(0, 1)], "must map"),
        ({"a": 1.0}, "nothing to calibrate"),
        ({"a": (0, 1), "b": np.nan}, "finite number"),
        ({"noise_sd": (0, 1)}, "Rename"),
        ({f"a{index}": (0, 1) for index in range(MAX_PARAMETER_COUNT + 1)}, "the limit is"),
    ],
)
def test_invalid_params_are_rejected(params, message):
    with pytest.raises(InputError, match=message):
        parse_params(params)
