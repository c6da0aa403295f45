"""Selecting the model source from the arguments of `calibrate`."""

from collections.abc import Callable
from typing import Any

from orthocal.acquisition.budget import Budget
from orthocal.emulation.runs.matching import require_emulable
from orthocal.emulation.runs.specification import Runs
from orthocal.errors import InputError
from orthocal.execution.base import ExternalSimulator
from orthocal.model_sources.base import ModelSource
from orthocal.model_sources.budget import BudgetSource
from orthocal.model_sources.direct import DirectSource
from orthocal.model_sources.run_table import RunTableSource
from orthocal.problem import Problem


def select_model_source(
    model: Any,
    problem: Problem,
    *,
    x: Any = None,
    jacobian: Callable[..., Any] | None = None,
    budget: Any = None,
    executor: Any = None,
) -> ModelSource:
    """Return the source for `model`. The keyword arguments are those of `calibrate`."""
    if budget is None and not isinstance(model, Runs | ExternalSimulator):
        return DirectSource(model, problem, x, jacobian, executor)
    if jacobian is not None:
        raise InputError("An emulator has its own gradients, so jacobian is not used. Leave it out.")
    require_emulable(problem)
    if isinstance(model, Runs):
        if budget is not None:
            raise InputError(
                "A table of runs cannot make more, so it takes no budget. To build on it, pass the simulator as "
                "the model, with budget=oc.Budget(runs, start=table)."
            )
        return RunTableSource(model, problem)
    if budget is None:
        raise InputError(
            f"To calibrate {model.describe_simulator()}, give a budget: the most runs to make, as in budget=100. "
            "Allow about 40 for each parameter."
        )
    return BudgetSource(model, problem, budget if isinstance(budget, Budget) else Budget(budget), executor)
