"""Calibrate a Modelica model, or any other that is exported as an FMU, through FMPy (pip install fmpy).

    python fmu.py Cooling.fmu

The FMU needs the parameters `rate` and `ambient` and the output `temperature`. Any Modelica tool can export one
from this model. Without such a tool, `pythonfmu build -f fmu_source.py` builds one from the file beside this.

    model Cooling
      parameter Real rate = 0.1, ambient = 20;
      output Real temperature(start = 90, fixed = true);
    equation
      der(temperature) = -rate * (temperature - ambient);
    end Cooling;
"""

import sys
from tempfile import TemporaryDirectory

import fmpy
import numpy as np
from scipy.interpolate import CubicSpline

import orthocal as oc

END = 30.0

if len(sys.argv) != 2:
    sys.exit(__doc__)

# Synthetic measurements of a cup that also cools by evaporation, which the model ignores.
minutes = np.linspace(0, END, 31)
measured = 20 + 55 * np.exp(-0.06 * minutes) + 15 * np.exp(-0.4 * minutes)
measured += np.random.default_rng(1).normal(0, 0.3, len(minutes))

with TemporaryDirectory() as directory:
    # Unpacking and loading an FMU takes far longer than running it, so do that once.
    description = fmpy.read_model_description(fmpy.extract(sys.argv[1], directory))
    instance = fmpy.instantiate_fmu(directory, description)

    def cooling(time, rate, ambient):
        instance.reset()
        result = fmpy.simulate_fmu(
            directory,
            model_description=description,
            fmu_instance=instance,
            start_values={"rate": float(rate), "ambient": float(ambient)},
            stop_time=END,
            output_interval=1.0,
            output=["temperature"],
        )
        # A run that stopped early gives NaN past its end, which rules these parameters out.
        return CubicSpline(result["time"], result["temperature"], extrapolate=False)(time)

    fit = oc.calibrate(cooling, minutes, measured, {"rate": (0.01, 0.5), "ambient": (0, 50)}, ess=500, seed=1)
    print(fit)
    instance.freeInstance()
