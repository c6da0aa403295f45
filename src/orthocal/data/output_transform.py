"""The scale on which an output's loss, bias and noise are defined.

Measurements and model values are transformed on entry, so inference never sees the user's units. Predictions,
leave-one-out and plots invert the transform.
"""

from enum import StrEnum

import numpy as np

from orthocal.utilities.arrays import FloatArray


class OutputTransform(StrEnum):
    """An increasing function of an output. The values are those of the `transform` argument."""

    NONE = "none"
    LOG = "log"
    SQRT = "sqrt"

    @property
    def is_identity(self) -> bool:
        """Whether the transform leaves values unchanged."""
        return self is OutputTransform.NONE

    @property
    def domain_description(self) -> str:
        """The values whose transform is finite, as an adjective."""
        return {"none": "finite", "log": "positive", "sqrt": "non-negative"}[self]

    def format_name(self, output_name: str) -> str:
        """Return the name of the transformed quantity, such as "log(y)"."""
        return output_name if self.is_identity else f"{self}({output_name})"

    def apply_to(self, values: FloatArray) -> FloatArray:
        """Return the transform of `values`, which is not finite outside the domain."""
        if self.is_identity:
            return values
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.log(values) if self is OutputTransform.LOG else np.sqrt(values))

    def to_user_units(self, transformed: FloatArray) -> FloatArray:
        """Invert `apply_to`. A negative square root maps to zero, so that quantiles map to quantiles."""
        if self.is_identity:
            return transformed
        with np.errstate(over="ignore"):
            return np.asarray(
                np.exp(transformed) if self is OutputTransform.LOG else np.maximum(transformed, 0) ** 2
            )

    def compute_inverse_slope(self, transformed: FloatArray) -> FloatArray:
        """Return the derivative of `to_user_units` at `transformed`."""
        if self.is_identity:
            return np.ones_like(transformed)
        return self.to_user_units(transformed) if self is OutputTransform.LOG else 2 * transformed
