"""The loss that defines θ, validated against the measurements and ready to discretise."""

from dataclasses import dataclass, replace

import numpy as np

from orthocal.bias.kernels import Sites
from orthocal.data.measurements import Measurements, Output, parse_per_output
from orthocal.data.validation import parse_per_input, parse_positive
from orthocal.errors import InputError
from orthocal.loss.measure import Measure, parse_measure
from orthocal.loss.quadrature import QuadratureRule, build_sobolev_rule, list_multi_indices
from orthocal.loss.specification import Loss
from orthocal.utilities.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class LossDefinition:
    """A loss with its defaults resolved.

    Attributes:
        measure: the measure μ over the inputs.
        derivative_orders: (terms, inputs), the multi-index of each term of the Sobolev norm.
        derivative_lengths: (inputs,), the length that multiplies a derivative in each input.
        output_weights: (outputs,).
        given_weights: the user's weight for each output, or None where it follows the measurements.
        is_expected: whether the loss is averaged over the emulator's uncertainty.
    """

    measure: Measure
    derivative_orders: IntArray
    derivative_lengths: FloatArray
    output_weights: FloatArray
    given_weights: tuple[float | None, ...]
    is_expected: bool

    @property
    def order(self) -> int:
        """The maximum derivative order."""
        return int(self.derivative_orders.sum(axis=1).max())

    @property
    def description(self) -> str:
        """The phrase that defines θ in a summary."""
        norm = f"the Sobolev norm of order {self.order} (values and derivatives)" if self.order else "L²"
        return f"best fit in {'expected ' if self.is_expected else ''}{norm} over {self.measure.description}"

    def reweight_outputs(self, measurements: Measurements) -> LossDefinition:
        """Return the loss with its default weights taken from `measurements`, whose outliers may have changed."""
        return replace(self, output_weights=_compute_output_weights(self.given_weights, measurements))

    def build_rules(self, measurements: Measurements, node_count: int) -> tuple[QuadratureRule, ...]:
        """Return a rule for each output, with about `node_count` nodes in each cell of the measure."""
        if self.measure.is_data:
            rules = _build_data_rules(measurements)
        else:
            nodes, weights = self.measure.compute_nodes(node_count)
            points = np.vstack([nodes, measurements.points.min(axis=0), measurements.points.max(axis=0)])
            bounds = np.array([points.min(axis=0), points.max(axis=0)])
            rule = build_sobolev_rule(nodes, weights, self.derivative_orders, self.derivative_lengths, bounds)
            rules = [rule] * len(self.output_weights)
        return tuple(
            replace(rule, weight_factor=rule.weight_factor * np.sqrt(weight))
            for rule, weight in zip(rules, self.output_weights, strict=True)
        )


def _build_data_rules(measurements: Measurements) -> list[QuadratureRule]:
    """Return a rule for each output that weights its measured rows equally."""
    rules = []
    for replicates in measurements.replicates:
        indices = replicates.point_indices
        points = measurements.points[indices]
        sqrt_weights = np.sqrt(replicates.counts / replicates.counts.sum())
        rules.append(
            QuadratureRule(points, Sites.from_points(points), sqrt_weights, measured_indices=indices)
        )
    return rules


def build_loss_definition(loss: Loss, measurements: Measurements) -> LossDefinition:
    """Return the definition of `loss` for these `measurements`, or raise `InputError` if it is invalid."""
    space = measurements.input_space
    measure = parse_measure(loss.over, measurements)
    is_differentiable = _find_differentiable_inputs(measure, measurements)
    if loss.order and not any(is_differentiable):
        raise InputError(
            f"A loss of order {loss.order} needs an input that varies continuously, and there is none over "
            f"{measure.description}. Use order=0, or give over a range."
        )
    lengths = np.nan_to_num(parse_per_input(loss.length, space.names, "The loss's length"), nan=1.0)
    given_weights = _parse_given_weights(loss, measurements)
    weights = _compute_output_weights(given_weights, measurements)
    orders = list_multi_indices(is_differentiable, loss.order)
    return LossDefinition(measure, orders, lengths, weights, given_weights, bool(loss.expected))


def _parse_given_weights(loss: Loss, measurements: Measurements) -> tuple[float | None, ...]:
    given = parse_per_output(loss.weights, measurements.output_names, "The loss's weights")
    return tuple(
        None if given[name] is None else parse_positive(given[name], f"The weight of {name!r}")
        for name in measurements.output_names
    )


def _compute_output_weights(
    given_weights: tuple[float | None, ...], measurements: Measurements
) -> FloatArray:
    pairs = zip(given_weights, measurements.outputs, strict=True)
    return np.array(
        [
            weight or (_compute_default_weight(output) if len(given_weights) > 1 else 1.0)
            for weight, output in pairs
        ]
    )


def _find_differentiable_inputs(measure: Measure, measurements: Measurements) -> list[bool]:
    space = measurements.input_space
    if measure.explicit_nodes is not None:
        extents = np.ptp(np.vstack([measure.explicit_nodes[0], measurements.points]), axis=0)
        return [
            name not in space.labels and extent > 0 for name, extent in zip(space.names, extents, strict=True)
        ]
    return [
        any(cell[column].high > cell[column].low for cell in measure.cells)
        for column in range(len(space.names))
    ]


def _compute_default_weight(output: Output) -> float:
    values = output.inlier_values
    if np.ptp(values) > 0:
        return float(1 / values.var(ddof=1))
    return float(1 / (output.noise.known_sd or values[0] or 1.0) ** 2)
