"""Calibrations whose runs fail, whose workers die, or which are killed; and the gain from more workers.

    python -m benchmarks.unreliable_runs

It needs a C compiler and the `test` extra, and takes about five minutes, nearly all of it asleep.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

import orthocal as oc
from orthocal.execution.runner import Runner

SOURCE = Path(__file__).with_name("unreliable.c")
X = np.random.default_rng(0).uniform(0, 3, 30)
Y = 3.5 * np.exp(-1.7 * X) + 1.5 * np.exp(-0.2 * X) + np.random.default_rng(1).normal(0, 0.05, 30)
PARAMS = {"height": (2, 7), "rate": (0.4, 2.5), "floor": (0, 2), "tilt": (-0.3, 0.3)}
BUDGET = 96


def build_command(seconds, failing_percent=0):
    return oc.Command(
        ["./unreliable", seconds, failing_percent, *(f"{{{name}}}" for name in PARAMS), "{x}"], timeout=3
    )


def evaluate_slow_model(x, height, rate, floor, tilt):
    time.sleep(1)
    return height * np.exp(-rate * x) + floor + np.sin(tilt * x)


def calibrate_on_budget(model, journal, workers=8, executor=None):
    budget = oc.Budget(BUDGET, batch=8, journal=journal, workers=workers)
    return oc.calibrate(model, X, Y, PARAMS, budget=budget, executor=executor, seed=1)


def stack_draws(fit):
    return np.array([fit.draws[name] for name in PARAMS])


def read_log(event):
    """The runs that the program says it began, finished, or spoiled on purpose, by their parameters."""
    lines = Path("log").read_text().splitlines() if Path("log").exists() else []
    return [tuple(map(float, line.split()[1:])) for line in lines if line.startswith(event)]


def read_journal_runs(path):
    records = map(json.loads, Path(path).read_text().splitlines())
    return {tuple(record["theta"].values()): record for record in records if record.get("kind") == "run"}


def find_running_programs():
    executable = os.path.abspath("unreliable")
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if executable in (process.info["cmdline"] or ())
    ]


def wait_for_runs(count):
    while len(read_log("began")) < count:
        time.sleep(0.01)


def kill_worker(client):
    """Each run has a supervisor process, whose parent on Dask is the worker."""
    wait_for_runs(20)
    while True:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # a run may exit during the iteration
                if process.name() == "unreliable" and process.status() == psutil.STATUS_SLEEPING:
                    supervisor = process.parent()
                    (supervisor.parent() if client else supervisor).kill()
                    print("  a worker was killed")
                    return


def check_unreliable_fit(client=None):
    killer = threading.Thread(target=kill_worker, args=(client,), daemon=True)
    killer.start()
    fit = calibrate_on_budget(build_command(0.5, failing_percent=10), "journal", executor=client)
    killer.join(1)
    runs = read_journal_runs("journal")
    failures = [run["failure"] for run in runs.values() if run["failure"]]
    lost = [theta for theta in read_log("finished") if theta not in runs or runs[theta]["failure"]]
    reported_count = sum("on purpose" in (runs[theta]["failure"] or "") for theta in set(read_log("spoiled")))
    print(f"  {len(runs)} runs, {len(failures)} failed: {dict(Counter(f[:22] for f in failures))}")
    print(f"  spoiled runs reported with their stderr: {reported_count} of {len(set(read_log('spoiled')))}")
    print(f"  finished runs lost: {len(lost)}; orphaned processes: {len(find_running_programs())}")
    print(f"  the summary shows stderr: {'on purpose' in str(fit)}")
    reference_draws = stack_draws(calibrate_on_budget(build_command(0), False))
    shift = np.abs(stack_draws(fit).mean((1, 2)) - reference_draws.mean((1, 2))) / reference_draws.std((1, 2))
    print(f"  means are within {shift.max():.2f} sd of a fit with no failures")


def check_unreliable_fit_on_dask():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=4, **options) as cluster, Client(cluster) as client:
        check_unreliable_fit(client)


def check_resumption(signal_number):
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from benchmarks.unreliable_runs import *; "
        "calibrate_on_budget(build_command(0.3), 'journal', workers=3)"
    )
    environment = {**os.environ, "PYTHONPATH": str(SOURCE.parents[1])}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=environment, stderr=subprocess.DEVNULL
    ) as process:
        wait_for_runs(44)
        time.sleep(0.1)
        process.send_signal(signal_number)
    time.sleep(1)
    orphan_count, finished_before_count = len(find_running_programs()), len(read_log("finished"))
    resumed = calibrate_on_budget(build_command(0.3), "journal")
    finished, run_count = read_log("finished"), resumed.record.emulation.spending.spent
    is_identical = np.array_equal(
        stack_draws(resumed), stack_draws(calibrate_on_budget(build_command(0), False))
    )
    print(f"  stopped after {finished_before_count} of {run_count} runs; orphaned processes: {orphan_count}")
    print(
        f"  finished runs repeated: {len(finished) - run_count} (1 verifies the journal); "
        f"identical draws: {is_identical}"
    )


def measure_fit_speedup(model):
    calibrate_on_budget(build_command(0), False)  # to leave imports out of both timings
    seconds, cpu = {}, {}
    for workers in (8, 1):
        start_time, start_cpu = time.perf_counter(), sum(os.times()[:4])
        calibrate_on_budget(model(), f"journal-{workers}", workers)
        seconds[workers], cpu[workers] = time.perf_counter() - start_time, sum(os.times()[:4]) - start_cpu
    print(
        f"  {len(read_journal_runs('journal-1'))} runs: {seconds[1]:.1f} s with 1 worker, "
        f"{seconds[8]:.1f} s with 8 ({cpu[8]:.1f} s of CPU), {seconds[1] / seconds[8]:.1f} times as fast"
    )


def measure_run_speedup():
    seconds, thetas = {}, oc.design(PARAMS, 24).to_dict("records")
    for workers in (8, 1):
        start_time = time.perf_counter()
        with Runner(build_command(1), workers=workers, journal=f"journal-{workers}") as runner:
            runner.run({"x": X}, thetas)
        seconds[workers] = time.perf_counter() - start_time
    print(
        f"  {seconds[1]:.1f} s with 1 worker, {seconds[8]:.1f} s with 8, {seconds[1] / seconds[8]:.1f} times as fast"
    )


CASES = {
    "local": ("10% of runs fail and a local worker is killed", check_unreliable_fit),
    "dask": ("10% of runs fail and a Dask worker is killed", check_unreliable_fit_on_dask),
    "kill": ("Resuming after kill -9", lambda: check_resumption(signal.SIGKILL)),
    "interrupt": ("Resuming after Ctrl-C", lambda: check_resumption(signal.SIGINT)),
    "runs": ("24 journalled runs that sleep for 1 s, with no fitting", measure_run_speedup),
    "program": (
        "A whole calibration of a program that sleeps for 1 s",
        lambda: measure_fit_speedup(lambda: build_command(1)),
    ),
    "function": (
        "A whole calibration of a Python function that sleeps for 1 s",
        lambda: measure_fit_speedup(lambda: evaluate_slow_model),
    ),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        title, measure = CASES[case]
        print(title, flush=True)
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            subprocess.run(["cc", SOURCE, "-o", "unreliable", "-lm"], check=True)
            os.environ["UNRELIABLE_LOG"] = os.path.abspath("log")
            os.environ["UNRELIABLE_TURNS"] = os.path.abspath("turns")
            measure()
