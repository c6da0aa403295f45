"""What a Sobolev loss costs beside L², and the ion channel's time, as medians over seeds in one run.

python -m benchmarks.small_fits [ION CHANNEL CSV]
"""

import sys
import time

import numpy as np

import orthocal as oc
from benchmarks.problems import ION_CHANNEL_PARAMS, ONE_PARAMETER, PEDAGOGICAL, ion_channel


def measure_median_seconds(fit, *arguments, **options):
    times = []
    for seed in range(5):
        start = time.process_time()
        fit(*arguments, seed=seed, **options)
        times.append(time.process_time() - start)
    return np.median(times)


if __name__ == "__main__":
    PEDAGOGICAL.fit(30, 0)  # imports
    for name in ("Pedagogical", "Gu-Wang", "Decay"):
        problem = ONE_PARAMETER[name]
        for row_count in (30, 200):
            l2_seconds, order1_seconds, order2_seconds = (
                measure_median_seconds(problem.fit, row_count, loss=oc.Loss(problem.domain, order))
                for order in range(3)
            )
            print(
                f"{name}, n = {row_count}: L² {l2_seconds:.3f} s, "
                f"order 1 {order1_seconds / l2_seconds:.1f}×, order 2 {order2_seconds / l2_seconds:.1f}×"
            )
    if len(sys.argv) > 1:
        x, y = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1).T
        print(
            f"Ion channel: {measure_median_seconds(oc.calibrate, ion_channel, x, y, ION_CHANNEL_PARAMS):.2f} s"
        )
