"""The numbers of quadrature nodes that a dense factorisation can afford."""

from orthocal.errors import InputError
from orthocal.loss.definition import LossDefinition
from orthocal.loss.measure import Measure

# Nodes in each cell of the measure, by the number of inputs that vary in it.
_GAUSS_NODE_COUNTS = {
    1: (8, 16, 24, 32, 48, 64, 96, 128, 192, 256),
    2: (16, 36, 64, 100, 144, 196, 256),
    3: (27, 64, 125, 216),
}
_SOBOL_NODE_COUNTS = (32, 64, 128, 256)

# Factorisation is cubic in the sites (nodes times derivatives). Refinement stops at the first limit,
# and a loss whose coarsest rule exceeds the second is refused.
_AFFORDABLE_SITE_COUNT = 600
MAX_SITE_COUNT = 3000

# The more of the bias the data reveal, the more nodes it takes to average it without widening θ's spread.
_EXTRA_GAUSS_NODE_COUNTS = {
    1: (384, 512, 768, 1024, 2048),
    2: (400, 576, 784, 1089, 1521, 2116),
    3: (343, 512, 729, 1000, 1728),
}
_EXTRA_SOBOL_NODE_COUNTS = (512, 1024, 2048)
# The extra counts apply above this many inducing points, up to this many sites for each.
_EXTRA_NODES_THRESHOLD = 100
_SITES_PER_INDUCING_POINT = 3


def get_dense_node_counts(
    loss: LossDefinition, measure: Measure, parameter_count: int, inducing_point_count: int
) -> list[int]:
    """Return node counts per cell of `measure`, in increasing order. Many inducing points allow larger ones."""
    cell_count = len(measure.cells)
    counts = list(_GAUSS_NODE_COUNTS[measure.dimension] if measure.is_gauss else _SOBOL_NODE_COUNTS)
    sites_per_node = cell_count * len(loss.derivative_orders)
    if sites_per_node * counts[0] > MAX_SITE_COUNT and not measure.is_quasi_random:
        raise InputError(
            f"The loss over {loss.measure.description} needs {sites_per_node * counts[0]} nodes, and the limit is "
            f"{MAX_SITE_COUNT}. Use Loss(over='data'), fewer levels or a lower order."
        )
    max_count = _AFFORDABLE_SITE_COUNT
    if inducing_point_count > _EXTRA_NODES_THRESHOLD:
        counts += (
            _EXTRA_GAUSS_NODE_COUNTS[measure.dimension] if measure.is_gauss else _EXTRA_SOBOL_NODE_COUNTS
        )
        max_count = max(max_count, int(_SITES_PER_INDUCING_POINT * inducing_point_count))
    max_count = min(max_count // sites_per_node, measure.max_node_count // 2)
    affordable = [count for count in counts if count <= max_count] or counts[:1]
    min_count = max(counts[1] * min(cell_count, 4), 2 * parameter_count + 4)
    return [count for count in affordable if count * cell_count >= min_count] or affordable[-1:]
