"""What the commands print. Results go to standard output, and everything else to standard error."""

import json
import math
import sys
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orthocal.fit import Fit

EXIT_INVALID_INPUT = 2
EXIT_UNRELIABLE_RESULT = 3
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def print_to_stderr(*lines: object) -> None:
    """Print each non-empty line to standard error."""
    for line in filter(None, lines):
        print(line, file=sys.stderr)


def print_fit(fit: Fit, *, as_json: bool) -> int:
    """Print the summary as text or JSON, and return the exit status."""
    if as_json:
        print_json(_build_json_summary(fit))
    else:
        print(fit, flush=True)
    return 0 if fit.converged else EXIT_UNRELIABLE_RESULT


def _build_json_summary(fit: Fit) -> dict[str, Any]:
    from orthocal.report.noise import summarise_noise
    from orthocal.report.summary import build_summary
    from orthocal.results.estimates import compute_estimate

    record, estimates = fit.record, fit.estimates()
    return {
        "parameters": {name: estimates[name] for name in record.parameter_names},
        "noise": {
            name: estimate for name, estimate in estimates.items() if name not in record.parameter_names
        },
        "noise_form": summarise_noise(record),
        "hyperparameters": {name: compute_estimate(record, name) for name in fit.hyperparameters},
        "transform": {output.name: output.measured.transform for output in record.outputs},
        "fixed": record.fixed_values,
        "meaning": " ".join(build_summary(record).meaning),
        "measured": {output.name: len(output.measured.measured_rows) for output in record.outputs},
        "rows": len(record.x),
        "converged": fit.converged,
        "seed": record.seed,
        "warnings": fit.warnings,
    }


def print_json(value: Mapping[str, Any]) -> None:
    """Print `value` as strict JSON, with null for NaN and infinity."""
    print(json.dumps(_to_json_value(value), indent=2, allow_nan=False), flush=True)


def _to_json_value(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return _to_json_value(asdict(value))
    if isinstance(value, Mapping):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if hasattr(value, "tolist"):
        return _to_json_value(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
