"""Newton's law of cooling, as a stand-in for a Modelica export.

`pythonfmu build -f fmu_source.py` makes Cooling.fmu.
"""

from math import exp

from pythonfmu import Fmi2Causality, Fmi2Slave, Fmi2Variability, Real


class Cooling(Fmi2Slave):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.rate, self.ambient, self.temperature = 0.1, 20.0, 90.0
        for name in ("rate", "ambient"):
            self.register_variable(
                Real(name, causality=Fmi2Causality.parameter, variability=Fmi2Variability.fixed)
            )
        self.register_variable(Real("temperature", causality=Fmi2Causality.output))

    def do_step(self, current_time, step_size):
        self.temperature = self.ambient + (self.temperature - self.ambient) * exp(-self.rate * step_size)
        return True
