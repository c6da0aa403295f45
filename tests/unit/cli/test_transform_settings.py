"""The study keys and flags for a transform and for a prior on the noise sd."""

import pytest

from orthocal.cli.flags import Flags, open_study
from orthocal.cli.study_check import check_study
from orthocal.errors import InputError

TABLE = "t,u [mg],v,sd [mg]\n1,2.1,4,0.1\n2,3.9,9,0.2\n3,6.2,11,0.3\n4,7.7,17,0.4\n"
STUDY = """
[data]
file = "data.csv"
y = ["u", "v"]
{settings}
[model]
formula = {{ u = "a * t", v = "2 * a * t" }}
[parameters]
a = [1, 3]
"""


@pytest.fixture
def describe_study(tmp_path):
    def run_check(settings="", **flags):
        (tmp_path / "data.csv").write_text(TABLE)
        (tmp_path / "study.toml").write_text(STUDY.format(settings=settings))
        return "\n".join(check_study(open_study(tmp_path / "study.toml", Flags(**flags))))

    return run_check


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        ('transform = "log"', {}, ["log", "log"]),
        ('transform = { v = "sqrt" }', {}, ["", "sqrt"]),
        ('transform = { v = "sqrt" }', {"transform": ["log"]}, ["log", "log"]),
        ('transform = "log"', {"transform": ["none"]}, ["", ""]),
        ("", {"transform": ["u=log", "v=sqrt"]}, ["log", "sqrt"]),
    ],
)
def test_transform_is_read(describe_study, settings, flags, expected):
    lines = [line for line in describe_study(settings, **flags).splitlines() if line.startswith("  output")]
    assert [line.partition("; transform ")[2] for line in lines] == expected
    assert "2.1 to 7.7" in lines[0]


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ('noise_sd = "gamma(2, scale=0.1)"', {}),
        ('noise_sd = { u = "0.1*sqrt(t)", v = "gamma(2, scale=0.1)" }', {}),
        ("", {"noise_sd": ["gamma(2, scale=0.1)"]}),
        ("", {"noise_sd": ["u=sqrt(t)", "v=gamma(2, scale=0.1)"]}),
    ],
)
def test_noise_prior_is_read(describe_study, settings, flags):
    assert "Prior of the noise sd of v: gamma(2, scale=0.1)." in describe_study(settings, **flags)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('transform = "ln"', 'data.transform.*"log", "sqrt"'),
        ('transform = { w = "log" }', "transform names 'w'"),
        ('transform = "log"\nnoise_sd = { u = "sd" }', r"'sd' is in 'mg'.*sd of log\(u\)"),
        ('noise_sd = "halfnormal(scale=0.1)"', "names no continuous SciPy distribution.*halfnorm"),
    ],
)
def test_invalid_setting_is_rejected(describe_study, settings, message):
    with pytest.raises(InputError, match=message):
        describe_study(settings)
