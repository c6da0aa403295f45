"""Install orthocal outside the checkout, from a wheel and from a git URL, and calibrate with each installation.

    python benchmarks/installation.py [DATA_DIRECTORY]

Each installation runs the README's example and, given DATA_DIRECTORY, fits its wiffle_ball/ball.csv from the command
line. The git URL installs the last commit; the wheel is built from the working tree.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
ASSERT_INSTALLED = (
    "import sys, orthocal; assert orthocal.__file__.startswith(sys.prefix), orthocal.__file__\n"
)
WIFFLE_BALL_FLAGS = ["--y", "time_s", "--model", "sqrt(2*height_m/g)", "--param", "g=6:14", "--seed", "1"]


def run_command(directory, *command):
    return subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def run_readme_example(directory, python):
    summary = run_command(directory, python, "-W", "error", "-c", ASSERT_INSTALLED + EXAMPLE)
    estimate = " ".join(re.search(r"^g .*", summary, re.MULTILINE)[0].split())
    report_path = directory / "fit.html"
    figure_count = report_path.read_text(encoding="utf-8").count("<svg")
    report_path.unlink()
    return f"{estimate}; a report with {figure_count} figures"


def fit_wiffle_ball(directory, executable, data_directory):
    table_path = data_directory / "wiffle_ball" / "ball.csv"
    run_command(directory, executable, "fit", table_path, *WIFFLE_BALL_FLAGS, "--out", "results")
    g = json.loads(run_command(directory, executable, "summary", "results", "--json"))["parameters"]["g"]
    return f"g = {g['mean']:.3f}, 95% interval {g['low']:.3f} to {g['high']:.3f}, ESS {g['ess']:.0f}"


def check_installations(directory, data_directory):
    run_command(directory, sys.executable, "-m", "venv", "env")
    python = directory / "env" / "bin" / "python"
    executable = python.with_name("orthocal")
    run_command(directory, python, "-m", "pip", "wheel", "--no-deps", ROOT)
    sources = {"wheel": next(directory.glob("orthocal-*.whl")), "git URL": f"git+{ROOT.as_uri()}"}
    for name, source in sources.items():
        run_command(directory, python, "-m", "pip", "install", source)
        print(f"{name}: orthocal {run_command(directory, executable, '--version').strip()}")
        print(f"  README example: {run_readme_example(directory, python)}")
        if data_directory:
            print(f"  wiffle ball: {fit_wiffle_ball(directory, executable, data_directory)}")
        run_command(directory, python, "-m", "pip", "uninstall", "--yes", "orthocal")


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        check_installations(Path(directory).resolve(), Path(sys.argv[1]).resolve() if sys.argv[1:] else None)
