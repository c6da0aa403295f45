"""Models that the standard pickle module cannot send to another process."""

import pickle
import runpy
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import orthocal as oc
from orthocal.execution.runner import Runner
from orthocal.utilities.serialization import make_portable

SCRIPT = """
import functools
@functools.cache
def compute_factorial(n):
    return n * compute_factorial(n - 1) if n else 1
model = lambda inputs, theta: compute_factorial(4) * theta["slope"]
"""


def test_a_cached_helper_in_the_main_script_reaches_a_worker(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    namespace = runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
    monkeypatch.setattr("__main__.compute_factorial", namespace["compute_factorial"], raising=False)
    with Runner(namespace["model"], workers=1, timeout=60) as runner:
        assert runner.run({}, [{"slope": 2.0}])[0].outputs["y"] == [48]


def test_a_lambda_runs_on_a_process_pool_without_a_budget():
    x = np.linspace(1, 2, 6)
    arguments = (lambda x, slope: float(slope) * x, x, 2 * x + np.sin(9 * x) / 50, {"slope": (1, 3)})
    options = {"bias": "none", "ess": 100, "seed": 1}
    with ProcessPoolExecutor(1) as pool:
        draws = oc.calibrate(*arguments, executor=pool, **options).draws["slope"]
    np.testing.assert_array_equal(draws, oc.calibrate(*arguments, **options).draws["slope"])


def test_an_unpicklable_model_is_refused_with_a_remedy():
    lock = threading.Lock()
    with ProcessPoolExecutor(1) as pool, pytest.raises(oc.InputError, match="inside the function"):
        pickle.dumps(make_portable(lambda: lock, pool))
