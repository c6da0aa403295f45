"""Bayesian calibration of imperfect simulators, with a bias orthogonal to the model's gradient."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orthocal.acquisition.budget import Budget as Budget
    from orthocal.acquisition.manual_design import design as design
    from orthocal.bias.specification import Bias as Bias
    from orthocal.calibration import calibrate as calibrate
    from orthocal.comparison import compare as compare
    from orthocal.emulation.runs.specification import Runs as Runs
    from orthocal.errors import InputError as InputError
    from orthocal.errors import SimulatorError as SimulatorError
    from orthocal.fit import Fit as Fit
    from orthocal.loading import load as load
    from orthocal.loss.specification import Levels as Levels
    from orthocal.loss.specification import Loss as Loss
    from orthocal.loss.specification import Points as Points
    from orthocal.noise.specification import Noise as Noise
    from orthocal.results.band import Band as Band
    from orthocal.simulators.command import Command as Command
    from orthocal.simulators.umbridge import UMBridge as UMBridge

__version__ = "0.5.0"

# SciPy takes a second to import, so each name's module is loaded on first use.
_MODULE_BY_NAME = {
    "Band": "results.band",
    "Bias": "bias.specification",
    "Budget": "acquisition.budget",
    "Command": "simulators.command",
    "Fit": "fit",
    "InputError": "errors",
    "Levels": "loss.specification",
    "Loss": "loss.specification",
    "Noise": "noise.specification",
    "Points": "loss.specification",
    "Runs": "emulation.runs.specification",
    "SimulatorError": "errors",
    "UMBridge": "simulators.umbridge",
    "calibrate": "calibration",
    "compare": "comparison",
    "design": "acquisition.manual_design",
    "load": "loading",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'orthocal' has no attribute {name!r}")
    return getattr(import_module(f"orthocal.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
