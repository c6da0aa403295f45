"""Upgrades of a saved fit's JSON structure, one format version at a time.

A migration uses only the stored keys of its own two versions, never a class, so it stays valid as the code changes.
"""

from collections.abc import Callable
from typing import Any

type JsonObject = dict[str, Any]


def migrate_structure(structure: JsonObject, version: int) -> None:
    """Upgrade `structure` in place from format `version` to the current one."""
    for source_version, migrate in MIGRATIONS.items():
        if source_version >= version:
            migrate(structure)


def _select_objects(structure: JsonObject, path: str) -> list[JsonObject]:
    """Return the non-null objects at a dotted `path`, where `*` is every item and `a|b` is both keys."""
    nodes: list[Any] = [structure]
    for step in filter(None, path.split(".")):
        if step == "*":
            nodes = [item for node in nodes for item in (node.values() if isinstance(node, dict) else node)]
        else:
            nodes = [node[key] for node in nodes for key in step.split("|") if node[key] is not None]
    return nodes


def _add_keys(structure: JsonObject, path: str, **values: Any) -> None:
    for node in _select_objects(structure, path):
        for key, value in values.items():
            node.setdefault(key, value)


def _migrate_1_to_2(structure: JsonObject) -> None:
    # Version 1 scaled the emulator's errors by the covariance at each draw, which null denotes.
    _add_keys(structure, "record.emulation.error_bases.*", reference=None)


def _migrate_2_to_3(structure: JsonObject) -> None:
    # Version 2 excluded no runs from the emulator, so there is no unfiltered one.
    _add_keys(structure, "record.emulation", whole=None)


def _migrate_3_to_4(structure: JsonObject) -> None:
    for output in _select_objects(structure, "record.outputs.*.measured"):
        _nest_noise_model(output)
    # Children are renamed before their parents, because the paths use version 3's keys.
    for path, new_keys in reversed(_VERSION_4_RENAMES.items()):
        for node in _select_objects(structure, path):
            for old_key in new_keys.keys() & node.keys():
                node[new_keys[old_key]] = node.pop(old_key)
    _add_keys(structure, "record.emulation", journal_status=None)
    _add_keys(structure, "record", quadrature_cell_corners=None)
    _add_keys(structure, "record.input_space", dtypes={}, units={}, is_series=False, row_index="")


def _nest_noise_model(output: JsonObject) -> None:
    """Replace version 3's four noise keys by one object, whose keys identify the noise model."""
    sd, reference_signal = output.pop("noise_sd"), output.pop("signal")
    particular_keys = {
        "inferred": {},
        "given": {"sd": sd},
        "relative": {"reference_signal": reference_signal},
    }
    output["noise"] = {"scale_factors": output.pop("noise_shape"), **particular_keys[output["noise"]]}


def _migrate_4_to_5(structure: JsonObject) -> None:
    # Version 4's noise was independent and normal, and nothing about its form was inferred.
    _add_keys(
        structure,
        "record.outputs.*.measurements.noise",
        specification={
            "variance": "constant",
            "correlation": "none",
            "tails": "normal",
            "detection_limits": [None, None],
        },
        outliers={"row_indices": _describe_empty_array("<i8"), "inflation": _describe_empty_array("<f8")},
        autocorrelation=None,
        censoring=None,
    )
    _add_keys(structure, "record.outputs.*", noise_prior_description="")
    _add_keys(structure, "record.outputs.*.measurements", transform="none", untransformed_values=None)
    # Version 4 had no projected bias, so no draw has a tangent term.
    for draws in _select_objects(structure, "record.thinned_draws"):
        shape = [*draws["draw_indices"]["shape"], 0]
        draws.setdefault("tangent_shifts", _describe_empty_array("<f8") | {"shape": shape})


def _describe_empty_array(dtype: str) -> JsonObject:
    return {"dtype": dtype, "shape": [0], "order": "C", "start": 0}


# Keyed by the version that each one upgrades from.
MIGRATIONS: dict[int, Callable[[JsonObject], None]] = {
    1: _migrate_1_to_2,
    2: _migrate_2_to_3,
    3: _migrate_3_to_4,
    4: _migrate_4_to_5,
}

# Path in version 3 -> {key in version 3: key in version 4}. Parents precede their children.
_VERSION_4_RENAMES = {
    "": {"values": "model_values"},
    "record": {
        "model": "model_description",
        "space": "input_space",
        "x": "inputs",
        "fixed": "fixed_parameters",
        "coordinates": "parameter_transform",
        "kind": "bias_kind",
        "loss": "loss_description",
        "loss_nodes": "quadrature_nodes",
        "loss_weights": "quadrature_weights",
        "draws": "posterior_draws",
        "hyperparameters": "hyperparameter_draws",
        "kept": "thinned_draws",
        "version": "library_version",
    },
    "record.space": {"form": "container_type", "labels": "categories"},
    "record.parameters.*": {
        "prior": "prior_description",
        "least_squares": "least_squares_estimate",
        "on_bound": "bound_probabilities",
    },
    "record.coordinates": {"centre": "location"},
    "record.kernel": {"columns": "input_indices", "is_text": "is_categorical"},
    "record.diagnostics.*": {"wanted_ess": "target_ess", "wanted_rhat": "max_rhat"},
    "record.kept": {
        "index": "draw_indices",
        "sweep": "sweep_indices",
        "free": "unclipped_theta",
        "model_error": "emulator_errors",
    },
    "record.numerics": {
        "nodes": "quadrature_node_count",
        "node_shift": "quadrature_shift",
        "is_resolved": "is_bias_resolved",
        "steps": "finite_difference_steps",
        "is_random": "is_stochastic",
    },
    "record.numerics.failures": {
        "tried": "evaluation_count",
        "failed": "failure_count",
        "example": "example_message",
    },
    "record.outputs.*": {"measured": "measurements", "weight": "loss_weight", "bias": "bias_draws"},
    "record.outputs.*.bias": {
        "knots": "inducing_points",
        "knot_noise": "inducing_noise_covariance",
        "knot_lengths": "inducing_lengthscales",
        "nodes": "quadrature_nodes",
        "lengths": "lengthscales",
        "at_nodes": "node_values",
        "spans": "reduced_basis",
    },
    "record.outputs.*.bias.nodes": {"orders": "derivative_orders"},
    "record.outputs.*.bias.spans": {"residuals": "basis_vectors", "nodes": "node_functionals"},
    "record.emulation": {
        "runs": "run_count",
        "failed": "failed_run_count",
        "partial": "partial_run_count",
        "failures": "failed_runs",
        "theta": "run_parameters",
        "share": "width_fractions",
        "spending": "budget_usage",
        "whole": "unfiltered_emulator",
    },
    "record.emulation.failures.*": {"theta": "parameters"},
    "record.emulation.spending": {
        "budget": "max_run_count",
        "spent": "run_count",
        "is_settled": "is_converged",
    },
    "record.emulation.error_bases.*": {"reference": "reference_theta"},
    "record.emulation.emulator|whole": {"inputs": "input_axes", "parameters": "parameter_axes"},
    "record.emulation.emulator|whole.inputs|parameters.*": {
        "low": "lower_bound",
        "high": "upper_bound",
        "logarithmic": "is_log",
        "levels": "categories",
    },
    "record.emulation.emulator|whole.outputs.*": {
        "process": "gaussian_process",
        "centre": "mean",
        "score_root": "score_covariance_factor",
        "truncation": "truncation_covariance_factor",
        "patterns": "missing_patterns",
        "pattern_of": "pattern_indices",
        "quality": "cross_validation",
    },
    "record.emulation.emulator|whole.outputs.*.process": {
        "sites": "training_points",
        "inputs": "input_count",
        "family": "kernel_family",
        "lengths": "lengthscales",
    },
    "record.emulation.emulator|whole.outputs.*.quality": {"error": "rmse", "relative_error": "relative_rmse"},
    "values": {"draws": "draw_indices"},
    "values.tables.*": {"curves": "basis_vectors", "scores": "coefficients"},
}
