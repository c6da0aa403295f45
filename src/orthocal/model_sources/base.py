"""The two steps of the calibration pipeline that depend on the kind of model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from orthocal.models.base import Model
from orthocal.posterior.initialisation import InitialisedPosterior
from orthocal.results.record import FitWarning, Record
from orthocal.utilities.progress import Progress


@dataclass(frozen=True)
class PreparedModel(ABC):
    """A model whose `posterior` is ready to sample."""

    posterior: InitialisedPosterior

    @abstractmethod
    def complete_record(self, record: Record) -> tuple[Record, Model]:
        """Return `record` with what it must store about the model, and the model to predict with."""

    def find_warnings(self, record: Record) -> tuple[FitWarning, ...]:
        """Return the warnings about the completed `record` that are particular to this kind of model."""
        return ()


class ModelSource(ABC):
    """The user's model with the arguments that say how to run it. `select_model_source` builds one."""

    @abstractmethod
    def prepare_model(self, seed: int, rng: np.random.Generator, progress: Progress) -> PreparedModel:
        """Run the model as needed to initialise the posterior. Sampling then continues with `rng`."""

    @abstractmethod
    def describe_cost(self, ess: int) -> list[str]:
        """Raise what a calibration would refuse, and return sentences on its cost at this `ess`, without sampling."""
