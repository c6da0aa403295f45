"""Every example runs as a user would run it, and gives the answer that is known for it."""

import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.optimize import curve_fit

from benchmarks.problems import FALLING_BALL
from tests.support.paths import PROJECT_DIRECTORY, TESTS_DIRECTORY

EXAMPLES = PROJECT_DIRECTORY / "examples"
NUMBER = r"-?\d+\.?\d*(?:e[-+]\d+)?"


@pytest.fixture
def run_example(tmp_path):
    def run_python(*arguments):
        process = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=600
        )
        assert process.returncode == 0, process.stderr
        assert "Warning" not in process.stderr
        return process.stdout

    return run_python


def parse_interval(stdout, name):
    """From a summary's table."""
    return tuple(
        map(float, re.search(rf"^{name} .*? ({NUMBER}) to ({NUMBER})", stdout, re.MULTILINE).groups())
    )


def parse_numbers_after(stdout, start):
    return [float(text) for text in re.findall(rf"(?<![\w.]){NUMBER}", stdout.split(start)[1].split("\n")[0])]


def is_image(path):
    return np.asarray(Image.open(path).convert("L")).std() > 10


def test_every_example_has_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in TESTS_DIRECTORY.rglob("test_*.py"))
    assert [path.name for path in EXAMPLES.glob("*.py") if path.name not in tests] == []


def test_falling_ball(run_example, tmp_path):
    stdout = run_example(EXAMPLES / "falling_ball.py")
    assert parse_numbers_after(stdout, "true path:") == pytest.approx(FALLING_BALL.best, abs=2e-3)
    for name, best in zip(FALLING_BALL.params, FALLING_BALL.best, strict=True):
        low, high = parse_interval(stdout, name)
        assert low < best < high < low + 0.4
    assert is_image(tmp_path / "falling_ball.png")
    assert "No problem was found" in (tmp_path / "falling_ball.html").read_text(encoding="utf-8")


def test_two_points_gives_the_slides_numbers(run_example, tmp_path):
    stdout = run_example(EXAMPLES / "two_points.py")
    assert "θ = -0.1072" in stdout
    assert "θ = 0.0227" in stdout
    assert "[[ 1.528 -0.849]\n [-0.849  0.472]]" in stdout
    assert is_image(tmp_path / "two_points.png")


def test_four_posteriors_gives_the_dense_formulas_numbers(run_example, tmp_path):
    stdout = run_example(EXAMPLES / "four_posteriors.py")
    expected = {
        "no bias:": (3.9781, 0.0103),
        "Kennedy-O'Hagan:": (2.2932, 0.4516),
        "L²:": (3.5345, 0.0760),
        "Sobolev:": (2.9886, 0.1347),
    }
    for name, (mean, sd) in expected.items():
        assert parse_numbers_after(stdout, name)[1:] == pytest.approx([mean, sd], abs=0.15 * sd)
    assert [parse_numbers_after(stdout, name)[0] for name in ("L²:", "Sobolev:")] == [3.565, 3.172]
    assert is_image(tmp_path / "four_posteriors.png")


def test_ion_channel_labels_its_synthetic_trace(run_example, tmp_path):
    stdout = run_example(EXAMPLES / "ion_channel.py")
    assert "a synthetic trace" in stdout
    free, orthogonal = (parse_numbers_after(stdout, name)[1::2] for name in ("Kennedy-O'Hagan:", "L²:"))
    assert (np.array(free) > 2 * np.array(orthogonal)).all()
    assert is_image(tmp_path / "ion_channel.png")


def test_ion_channel_on_the_real_trace(run_example, data):
    stdout = run_example(EXAMPLES / "ion_channel.py", data / "ion_channel" / "ion_channel.csv")
    assert "synthetic" not in stdout
    assert parse_numbers_after(stdout, "L²:")[::2] == pytest.approx([5.148, 4.107, 3.699], abs=0.04)
    assert parse_numbers_after(stdout, "Sobolev:")[::2] == pytest.approx([4.230, 2.553, 4.329], abs=0.04)


def test_ode(run_example, tmp_path):
    stdout = run_example(EXAMPLES / "ode.py")
    low, high, truth = parse_numbers_after(stdout, "B at time 2")
    assert low < truth < high < low + 0.04
    assert (tmp_path / "ode.html").exists()


@pytest.mark.skipif(sys.platform == "darwin", reason="pythonfmu has no binary for macOS")
def test_fmu_agrees_with_its_closed_form(run_example):
    run_example("-m", "pythonfmu", "build", "-f", EXAMPLES / "fmu_source.py")
    stdout = run_example(EXAMPLES / "fmu.py", "Cooling.fmu")
    best, _ = curve_fit(
        lambda t, rate, ambient: ambient + (90 - ambient) * np.exp(-rate * t),
        minutes := np.linspace(0, 30, 3001),
        20 + 55 * np.exp(-0.06 * minutes) + 15 * np.exp(-0.4 * minutes),
        (0.1, 20),
    )
    for name, value in zip(("rate", "ambient"), best, strict=True):
        low, high = parse_interval(stdout, name)
        assert abs(value - (low + high) / 2) < high - low < 0.05 * value
