"""Start-up, reading large tables, saving and loading: `python -m benchmarks.command_line [DATA_DIRECTORY]`."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import orthocal as oc
from orthocal.tables import read_table

REPEAT_COUNT = 3


def print_timing(label, action, repeat_count=1):
    """Print the best wall and CPU times, children included, and return the action's result."""

    def read_clocks():
        return np.array(
            [time.perf_counter(), time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])]
        )

    min_times = np.full(2, np.inf)
    for _ in range(repeat_count):
        start_times = read_clocks()
        result = action()
        min_times = np.minimum(min_times, read_clocks() - start_times)
    print(f"{label:<58}{min_times[0]:7.2f} s wall{min_times[1]:7.2f} s CPU", flush=True)
    return result


def build_python_action(*arguments):
    return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def time_start_up(data_directory, directory):
    print_timing("import orthocal", build_python_action("-c", "import orthocal"), REPEAT_COUNT)
    print_timing("orthocal --help", build_python_action("-m", "orthocal", "--help"), REPEAT_COUNT)
    fit = [
        "-m",
        "orthocal",
        "fit",
        data_directory / "wiffle_ball" / "ball.csv",
        "--y",
        "time_s",
        "--seed",
        "1",
    ]
    fit += ["--model", "sqrt(2*height_m/g)", "--param", "g=6:14"]
    print_timing("orthocal fit, wiffle ball", build_python_action(*fit), REPEAT_COUNT)
    print_timing(
        "the same with --out (saved fit and report)",
        build_python_action(*fit, "--out", directory),
        REPEAT_COUNT,
    )
    print_timing(
        "orthocal predict from it", build_python_action("-m", "orthocal", "predict", directory), REPEAT_COUNT
    )


def time_large_table(row_count, directory):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, row_count).round(7)
    y = (4 * x + x * np.sin(5 * x) + rng.normal(0, 0.2, row_count)).round(7)
    text = "x,y\n" + "".join(f"{a},{b}\n" for a, b in zip(x.tolist(), y.tolist(), strict=True))
    plain = directory / "plain.csv"
    plain.write_text(text)
    commas = directory / "commas.csv"
    commas.write_text(text.replace(",", ";").replace(".", ","))
    print_timing(f"{row_count:,} rows: read plain numbers", lambda: read_table(plain, ["x"], ["y"]))
    print_timing(f"{row_count:,} rows: read with decimal commas", lambda: read_table(commas, ["x"], ["y"]))
    fit, path = oc.calibrate(lambda x, t: t * x, x, y, {"t": (2, 5)}, seed=1), directory / f"{row_count}.nc"
    print_timing(f"{row_count:,} rows: save a Python function's fit", lambda: fit.save(path))
    print_timing(f"{row_count:,} rows: load it ({path.stat().st_size / 1e6:.0f} MB)", lambda: oc.load(path))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        time_start_up(Path(sys.argv[1] if sys.argv[1:] else "../shared/data"), Path(temporary_directory))
        for row_count in (100_000, 1_000_000):
            time_large_table(row_count, Path(temporary_directory))
