"""The calibrations in this directory's journals, which orthocal 0.3.0 wrote under Python 3.11.

Never regenerate the journals: they stand for the ones that users hold.
"""

import os
from pathlib import Path

import numpy as np

import orthocal as oc

HEIGHTS = np.linspace(0.5, 5, 6)
TIMES = np.sqrt(2 * HEIGHTS / 9) + np.array([0.01, -0.004, 0.006, -0.012, 0.003, -0.002])
PROGRAM = """#!/bin/sh
echo "$1" >> "$FALL_LOG"
exec awk -v factor="$FALL_FACTOR" 'BEGIN {
    for (i = 3; i < ARGC; i++) printf "%.17g\\n", sqrt(factor * ARGV[i] / ARGV[1]) + 1 / ARGV[2]
}' "$@"
"""


def compute_fall_time(height, g, steps):
    with open(os.environ["FALL_LOG"], "a") as log:
        print(g, file=log)
    return np.sqrt(float(os.environ["FALL_FACTOR"]) * height / g) + 1 / steps


def calibrate_fall(model_kind, **budget_options):
    Path("fall.sh").write_text(PROGRAM)
    model = oc.Command("sh fall.sh {g} {steps} {height}") if model_kind == "program" else compute_fall_time
    budget = oc.Budget(8, journal=f"{model_kind}.jsonl", **budget_options)
    params, loss = {"g": (6, 14), "steps": 200}, oc.Loss(over="data")
    return oc.calibrate(
        model,
        {"height": HEIGHTS} if model_kind == "program" else HEIGHTS,
        TIMES,
        params,
        loss=loss,
        budget=budget,
        ess=100,
        seed=1,
    )
