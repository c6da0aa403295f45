"""Checks against Dask, dask-jobqueue, UM-Bridge and Dakota that are too slow for the test suite.

    python -m benchmarks.protocols [CASE ...]

It needs the `test` extra. The case `slurm` also needs dask-jobqueue and a C compiler with OpenMP, and `dakota`
needs Dakota on PATH (conda-forge has it). Every server listens on the loopback interface only.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster

import orthocal as oc
from orthocal.execution.runner import Runner
from tests.support.simulators import X, run_once, script, serve_umbridge, slopes, wait_for

ROOT = Path(__file__).parents[1]
CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "silence_logs": 50,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}
DAKOTA_INPUT = """
method list_parameter_study list_of_points 1.5 200
variables continuous_design 1 descriptors 'slope' discrete_state_range 1 descriptors 'cells'
interface fork analysis_drivers 'driver' parameters_file 'params.in' results_file 'results.out' file_save
  work_directory named 'work' directory_save copy_files 'templatedir/*'
responses response_functions 1 descriptors 'y' no_gradients no_hessians
"""


def create_logging_program():
    """A simulator that takes 0.5 s, has a response that is hard to emulate, and logs each start."""
    formula = "for (i = 3; i < ARGC; i++) print ARGV[1] * ARGV[i] + sin(9 * ARGV[2] * ARGV[i])"
    text = f"""echo "$1" >> "{Path.cwd()}/starts"; sleep 0.5; awk 'BEGIN {{ {formula} }}' "$@" """
    return oc.Command([script("model", text), "{a}", "{b}", "{x}"])


def count_starts():
    return len(Path("starts").read_text().split()) if Path("starts").exists() else 0


def kill_dask_worker():
    x = np.linspace(0, 2, 15)
    y = x + np.sin(9 * x) + np.random.default_rng(0).normal(0, 0.05, 15)
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **CLUSTER_OPTIONS) as cluster,
        Client(cluster) as client,
    ):
        worker_pid = min(client.run(os.getpid).values())

        def kill_worker():
            while count_starts() < 22:
                time.sleep(0.02)
            os.kill(worker_pid, signal.SIGKILL)
            print(f"  killed a worker with 2 threads after {count_starts()} starts")

        threading.Thread(target=kill_worker, daemon=True).start()
        params, budget = {"a": (0, 2), "b": (0, 2)}, oc.Budget(32, batch=8)
        fit = oc.calibrate(
            create_logging_program(), x, y, params, budget=budget, executor=client, seed=1, ess=200
        )
    print(f"  {fit.record.emulation.spending.spent} runs, {count_starts()} starts (target: at most 34)")


def scale_adaptive_cluster():
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, **CLUSTER_OPTIONS) as cluster,
        Client(cluster) as client,
    ):
        cluster.adapt(minimum=0, maximum=2)
        with Runner(create_logging_program(), executor=client) as runner:
            for batch in range(2):
                runner.run(X, [{"a": batch, "b": index} for index in range(4)])
                worker_count, start_time = len(cluster.scheduler.workers), time.perf_counter()
                wait_for(lambda: not cluster.scheduler.workers)
                seconds = time.perf_counter() - start_time
                print(
                    f"  {worker_count} worker(s), then 0 after {seconds:.1f} s; {count_starts()} starts so far"
                )


def count_slurm_threads():
    """Run the job script that dask-jobqueue generates for the documented recipe, in bash instead of Slurm."""
    from dask_jobqueue.slurm import SLURMJob

    Path("threads.c").write_text(
        '#include <omp.h>\n#include <stdio.h>\nint main(void) { printf("%d\\n", omp_get_max_threads()); }'
    )
    subprocess.run(["cc", "-fopenmp", "threads.c", "-o", "threads"], check=True)
    page = (ROOT / "docs" / "guide" / "external-simulators.md").read_text()
    recipe = eval("dict" + re.search(r"= SLURMCluster(\(.*?\n\))", page, re.DOTALL)[1])
    recipe["worker_extra_args"] += [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment["SLURM_CPUS_PER_TASK"] = str(recipe["job_cpu"])
    for label, prologue in [("without its prologue", []), ("as documented", recipe["job_script_prologue"])]:
        with LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as cluster, Client(cluster) as client:
            job = SLURMJob(cluster.scheduler_address, "job", **recipe | {"job_script_prologue": prologue})
            argv = ["bash", "-c", job.job_script()]
            with subprocess.Popen(argv, env=environment, stderr=subprocess.DEVNULL, process_group=0) as shell:
                try:
                    run = run_once(oc.Command(["./threads", "{slope}"]), inputs={}, executor=client)
                finally:
                    os.killpg(shell.pid, signal.SIGKILL)
        print(f"  {label}: {run.outputs['y'][0]:g} OpenMP thread(s), with job_cpu={recipe['job_cpu']}")


def time_out_umbridge():
    Path("gain").write_text("1")
    for worker_count in (1, 2):
        with serve_umbridge("gain", worker_count) as url:
            model = oc.UMBridge(url, "curve", timeout=1, config={"hang_seconds": 6, "run_seconds": 0.7})
            with Runner(model, workers=worker_count) as runner:
                runs = runner.run(X, slopes(1, -2, *range(2, 12)))
        print(
            f"  {worker_count} worker(s): {sum(bool(run.failure) for run in runs)} of 12 failed (target: 1)"
        )
    with serve_umbridge("gain", 1) as url:
        start_time = time.perf_counter()
        oc.UMBridge(f"{url}/moved", "curve", timeout=5, config={"metadata_seconds": 33}).fingerprint()
        print(f"  metadata behind HTTP 308 arrived after {time.perf_counter() - start_time:.0f} s")


def compare_with_dakota():
    shutil.copytree(ROOT / "tests" / "programs" / "dakota_case", ".", dirs_exist_ok=True)
    Path("dakota.in").write_text(DAKOTA_INPUT)
    log = subprocess.run(["dakota", "-i", "dakota.in"], check=True, capture_output=True, text=True).stdout
    with Runner(oc.Command("driver", dakota=True, files="templatedir/*", keep="kept")) as runner:
        (run,) = runner.run({}, [{"slope": 1.5, "cells": 200}])
    dakota_value = float(re.search(r"(\S+) y\n", log)[1])
    print(f"  {log.splitlines()[0]} y = {dakota_value}; orthocal: y = {run.outputs['y'][0]}")
    expected, actual = (next(Path().glob(f"{name}/params.in*")).read_text() for name in ("work", "kept/*"))
    differences = {line.split()[-1] for line in set(expected.splitlines()) ^ set(actual.splitlines())}
    print(f"  lines of params.in that differ: {sorted(differences)} (expected: eval_id)")


def stop_endless_output():
    run = run_once(oc.Command(["yes", "{slope}"], keep="kept"), inputs={})
    size = next(Path("kept").glob("*/orthocal.out")).stat().st_size
    print(f"  `yes` {run.failure.partition(' (')[0]}, and was stopped at {size / 1e6:.0f} MB")


CASES = {
    "dask": kill_dask_worker,
    "adaptive": scale_adaptive_cluster,
    "slurm": count_slurm_threads,
    "umbridge": time_out_umbridge,
    "dakota": compare_with_dakota,
    "output": stop_endless_output,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        print(case, flush=True)
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            CASES[case]()
