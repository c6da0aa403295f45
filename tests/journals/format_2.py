"""The runs in format-2.jsonl, written by `run_line` with gain 2, gain 3, and then gain 3 with version "b".

Never regenerate the journal: it stands for the ones that users hold. The source of `compute_line` is hashed
into its fingerprint, and so must not change either.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from orthocal.execution.runner import Runner


def run_line(journal, gain, version=None):
    """Return two successful runs and a failed one, and the number of simulator starts."""

    def compute_line(inputs, theta):
        return gain * theta["slope"] * inputs["x"] if theta["slope"] > 0 else np.nan

    thetas = [{"slope": slope, "steps": 200} for slope in (1.0, 2.0, -1.0)]
    with (
        ThreadPoolExecutor(1) as pool,
        Runner(compute_line, executor=pool, journal=journal, version=version, study="line") as runner,
    ):
        return runner.run({"x": np.array([0.5, 1.0, 2.0])}, thetas), runner.start_count
