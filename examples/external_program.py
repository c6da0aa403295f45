"""Calibrate a compiled program on a budget of runs. It needs a C compiler.

The program, fall_time.c, ignores air; the synthetic measurements feel it. Run this twice: the second time,
every run comes from the journal that the first left in the current folder.
"""

import subprocess
from pathlib import Path

import numpy as np

import orthocal as oc

subprocess.run(["cc", Path(__file__).with_name("fall_time.c"), "-o", "fall_time", "-lm"], check=True)

height = np.linspace(0.5, 5, 20)
terminal_speed, gravity = 9.0, 9.81
time = terminal_speed / gravity * np.arccosh(np.exp(gravity * height / terminal_speed**2))
time += np.random.default_rng(1).normal(0, 0.01, len(height))

program = oc.Command(["./fall_time", "{g}", "{height}"], timeout=60)
fit = oc.calibrate(program, {"height": height}, {"time": time}, params={"g": (6, 14)}, budget=30, seed=1)
print(fit)
