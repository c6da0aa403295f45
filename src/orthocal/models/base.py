"""The `Model` interface, and the error of a model that approximates the simulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from orthocal.loss.quadrature import QuadratureRule
from orthocal.utilities.arrays import FloatArray, IntArray

# From θ in physical coordinates, (batch, parameters), to an array whose first axis is the batch.
BatchFunction = Callable[[FloatArray], FloatArray]


@dataclass(frozen=True)
class ErrorMoments:
    """An emulator's uncertainty at a batch of θ. Gradients are with respect to θ in physical coordinates."""

    # For each output, the map from its standard normal variables to its basis: (batch, variables, basis vectors).
    error_factors: Sequence[FloatArray]
    # (batch, parameters, rank): a factor of the covariance of ∫ ∇f z dμ.
    constraint_error_factor: FloatArray | None = None
    constraint_target: FloatArray | None = None  # (batch, parameters): the value of ∫ ∇f z dμ
    extra_loss: FloatArray | None = None  # (batch,): added to the loss
    loss_error_bound: FloatArray | None = None  # (batch,): bounds the difference from the simulator's loss

    def compute_loss_bounds(self, batch_size: int) -> tuple[FloatArray, FloatArray]:
        """Return lower and upper bounds, each (batch,), on the correction to the loss of the emulator's mean."""
        extra_loss = np.zeros(batch_size) if self.extra_loss is None else self.extra_loss
        error_bound = np.zeros(batch_size) if self.loss_error_bound is None else self.loss_error_bound
        return extra_loss - error_bound, extra_loss + error_bound


@dataclass(frozen=True)
class ModelError:
    """The Gaussian error of a model's values relative to the simulator's.

    Attributes:
        bases: for each output, the basis of its error, (basis vectors, distinct inputs).
        compute_moments: maps a batch of physical θ, and the model's values at the weighted quadrature nodes,
            to the error's moments.
    """

    bases: Sequence[FloatArray]
    compute_moments: Callable[[FloatArray, FloatArray], ErrorMoments]

    @property
    def is_zero(self) -> bool:
        """Whether the model is exact, so that work on its error can be skipped."""
        return not self.bases


NO_MODEL_ERROR = ModelError((), lambda theta, node_values: ErrorMoments(()))


@dataclass
class FailureCounter:
    """The number of θ evaluated, and the number at which the model raised an exception or returned NaN."""

    evaluation_count: int = 0
    failure_count: int = 0
    example_message: str = ""


class Model(ABC):
    """A model that can be evaluated at any encoded inputs, for many θ at once."""

    description = "the model"
    is_pointwise = True  # whether each value depends on its own inputs only
    has_error_term = False  # whether its values only approximate the simulator's
    is_smooth = False  # whether it is smooth in θ and defined everywhere by construction
    is_stochastic = False
    is_batched = True  # whether one vectorised call evaluates a batch of θ
    # For a fit loaded without its model: the thinned draws at which values are stored.
    stored_draw_indices: IntArray | None = None

    def __init__(self) -> None:
        self.failures = FailureCounter()
        self.formulas: dict[str, str] = {}

    @abstractmethod
    def bind_inputs(self, points: FloatArray) -> BatchFunction:
        """Return a function from θ to the values at `points`, (batch, outputs, points), NaN where the model fails."""

    def get_prior_range_model(self) -> Model:
        """Return the model to use over the whole prior; an emulator may be accurate only near the posterior."""
        return self

    def bind_jacobian(self, points: FloatArray) -> BatchFunction | None:
        """Return a function from θ to gradients (batch, parameters, outputs, points), or None if unavailable."""
        return None

    def require_pointwise(self, points: FloatArray, theta: FloatArray, purpose: str, remedy: str) -> None:  # noqa: B027
        """Raise `InputError` if the model is invalid at new `points`. The message includes `purpose` and `remedy`."""

    def describe_extrapolation(self, points: FloatArray) -> str:
        """Return a sentence if `points` are beyond the inputs that an emulator was trained on, or ""."""
        return ""

    def build_error_model(
        self, rules: Sequence[QuadratureRule], estimate_reality: Callable[[], FloatArray] | None
    ) -> ModelError:
        """Return the model's error at the measured inputs, and in the loss if there are `rules`.

        `estimate_reality` returns a pilot estimate at the weighted nodes, with the outputs concatenated.
        """
        return NO_MODEL_ERROR

    def sample_predictions(
        self, points: FloatArray, theta: FloatArray, model_error: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Return one draw per θ, (batch, outputs, points), given the standard normal variables `model_error`."""
        return self.bind_inputs(points)(theta)
