"""The user's specification of the bias."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from orthocal.errors import InputError, suggest_name

KERNELS = ("matern32", "matern52", "gaussian")


class BiasKind(StrEnum):
    """The bias priors. Other packages test the properties below, never the member."""

    PROJECTED = "projected"
    ORTHOGONAL = "orthogonal"
    KENNEDY_OHAGAN = "koh"
    NONE = "none"

    @property
    def has_process(self) -> bool:
        """Whether a Gaussian process is added to the model."""
        return self is not BiasKind.NONE

    @property
    def is_constrained(self) -> bool:
        """Whether θ minimises the loss, which constrains that process."""
        return self in (BiasKind.PROJECTED, BiasKind.ORTHOGONAL)

    @property
    def has_tangent(self) -> bool:
        """Whether the constraint is met by subtracting a multiple of the model's gradient, not by conditioning."""
        return self is BiasKind.PROJECTED

    @property
    def description(self) -> str:
        """The phrase for a summary."""
        return {
            "projected": "a projected bias",
            "orthogonal": "an orthogonal bias",
            "koh": "a Kennedy-O'Hagan bias",
            "none": "no bias",
        }[self]


KINDS = tuple(kind.value for kind in BiasKind)


@dataclass(frozen=True)
class Bias:
    """The prior of the difference between reality and the model.

    Attributes:
        kind: "projected" for a process minus its projection on the model's gradient, "orthogonal" for a process
            conditioned to be orthogonal to that gradient, "koh" for Kennedy and O'Hagan's free bias, or "none".
        kernel: "matern32", "matern52" or "gaussian"; a product over the inputs.
        lengthscale: in the inputs' units: one number, one for each input, or a mapping that names some
            inputs. The rest are inferred.
        sd: the standard deviation before the constraint: a number, or a mapping that names some outputs.
            The rest are inferred.
    """

    kind: str = "orthogonal"
    kernel: str = "matern52"
    lengthscale: float | Sequence[float] | Mapping[str, float] | None = None
    sd: float | Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"bias is {self.kind!r}. {suggest_name(str(self.kind), KINDS)}")
        if self.kernel not in KERNELS:
            raise InputError(
                f"The bias's kernel is {self.kernel!r}. {suggest_name(str(self.kernel), KERNELS)}"
            )

    @property
    def has_process(self) -> bool:
        """Whether a Gaussian process is added to the model."""
        return BiasKind(self.kind).has_process

    @property
    def is_constrained(self) -> bool:
        """Whether θ minimises the loss, which constrains that process."""
        return BiasKind(self.kind).is_constrained

    @property
    def has_tangent(self) -> bool:
        """Whether the constraint is met by subtracting a multiple of the model's gradient, not by conditioning."""
        return BiasKind(self.kind).has_tangent
