"""Space-filling designs in the unit cube."""

import numpy as np

from orthocal.utilities.arrays import FloatArray

# Maximin Latin hypercube.
# The total number of points over all candidate designs, which bounds the cost of the search.
_MAX_TOTAL_POINT_COUNT = 20_000
# A point's offset within its stratum. Below 0.5 it moves the outer points towards the faces of the cube,
# which reduces extrapolation.
_STRATUM_OFFSET = 0.2
# The exponent of the Morris-Mitchell criterion, applied here to nearest-neighbour distances.
_DISTANCE_EXPONENT = -4.0

# Greedy maximin augmentation.
# Enough random candidates to sample each empty region of a design in a few dimensions.
_MIN_CANDIDATE_COUNT = 2000
# Keeps a choice available at the last step of a large batch.
_CANDIDATES_PER_POINT = 10
# Candidates avoid the faces of the cube, where the quantile of an unbounded prior is infinite.
_CANDIDATE_BOUNDS = (0.01, 0.99)


def sample_space_filling_design(
    point_count: int,
    dimension_count: int,
    rng: np.random.Generator,
    existing_points: FloatArray | None = None,
    *,
    max_design_count: int = 200,
) -> FloatArray:
    """Return well-separated points in the unit cube, as (point_count, dimension_count).

    Args:
        point_count: the number of new points.
        dimension_count: the dimension of the cube.
        rng: the source of the candidates.
        existing_points: (any, dimension_count) a design to augment by greedy maximin selection.
            Without it, the result is the best of several random Latin hypercubes.
        max_design_count: the maximum number of Latin hypercubes to compare.
    """
    from scipy.spatial import KDTree

    if existing_points is not None and len(existing_points):
        candidate_count = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_POINT * point_count)
        candidates = rng.uniform(*_CANDIDATE_BOUNDS, (candidate_count, dimension_count))
        return _select_farthest_points(candidates, existing_points, point_count)
    design_count = int(np.clip(_MAX_TOTAL_POINT_COUNT // point_count, 1, max_design_count))
    strata = rng.random((design_count, point_count, dimension_count)).argsort(axis=1)
    designs = (strata + _STRATUM_OFFSET) / (point_count - (1 - 2 * _STRATUM_OFFSET))
    criteria = [
        np.sum(KDTree(design).query(design, k=2)[0][:, 1] ** _DISTANCE_EXPONENT) for design in designs
    ]
    return np.asarray(designs[np.argmin(criteria)])


def _select_farthest_points(
    candidates: FloatArray, existing_points: FloatArray, point_count: int
) -> FloatArray:
    from scipy.spatial import KDTree

    distances = KDTree(existing_points).query(candidates)[0]
    selected = []
    for _ in range(point_count):
        selected.append(candidates[distances.argmax()])
        distances = np.minimum(distances, np.linalg.norm(candidates - selected[-1], axis=1))
    return np.array(selected)
