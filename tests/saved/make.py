"""Write the saved fits that later releases must still open: `python -m tests.saved.make`.

Run it once for each format version. The files of a released version are never made again. The data are synthetic.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

import orthocal as oc
from orthocal.storage.schema import FORMAT_VERSION
from tests.support.saved_fits import build_noise_problem, compute_reported_values


def two_outputs(x, a, b, c):
    if b > 0.9:
        raise ValueError("too steep")
    return {"length/time": a * x["height"] + b * (x["ball"] == "golf") + c, "mass": a * np.sqrt(x["height"])}


def build_problems():
    """Between them they use as many parts of the record as small files can."""
    rng = np.random.default_rng(1)
    x, slopes = np.linspace(0.5, 3, 8), np.linspace(1, 3, 16)
    y = 2 * x + 0.2 * np.sin(3 * x) + rng.normal(0, 0.05, 8)
    mass = np.where(x < 0.6, np.nan, 2 * np.sqrt(x) + rng.normal(0, 0.05, 8))
    balls = {"height": x, "ball": np.array(["golf", "légère"] * 4)}
    curves = np.outer(slopes, x) + 0.1 * np.sin(np.outer(slopes, x))
    curves[-1] *= 30
    curves[0], curves[1, 6:] = np.nan, np.nan
    where, scattered = rng.uniform(0.4, 3.1, 16), np.linspace(1, 3, 16)
    few = oc.Loss(oc.Points(x[1::3], [1, 2, 1]))
    line = {"x": x, "y": y, "params": {"a": (1.3, 3)}}
    return {
        "function": {
            "model": two_outputs,
            "x": balls,
            "y": {"length/time": y, "mass": mass},
            "params": {"a": (1, 1.98), "b": stats.norm(0, 1), "c": 0.0},
            "noise_sd": {"length/time": 0.02 * (1 + x), "mass": "relative"},
            "loss": oc.Loss(oc.Points({name: column[1::3] for name, column in balls.items()})),
        },
        "formula": line | {"model": "a*x", "loss": oc.Loss(few.over, order=1)},
        "curves": line | {"model": oc.Runs(x, {"a": slopes}, curves), "loss": few},
        "scattered": line | {"model": oc.Runs(where, {"a": scattered}, where * scattered), "bias": "koh"},
        "noise": build_noise_problem(),
        "censored": line
        | {
            "model": "a*x",
            "bias": "projected",
            "transform": "log",
            "noise_sd": stats.halfnorm(scale=0.2),
            "noise": oc.Noise(detection_limits=(float(np.sort(y)[1]), None)),
        },
    }


def truncate_draws(fit, count=160):
    """With the bias of its first draws only, to keep the repository small."""
    record = fit.record

    def cut(part):
        arrays = {name: item for name, item in vars(part).items() if isinstance(item, np.ndarray)}
        return replace(
            part,
            **{
                name: a[:count]
                for name, a in arrays.items()
                if len(a) == len(record.thinned_draws.draw_indices)
            },
        )

    outputs = tuple(replace(output, bias=cut(output.bias)) for output in record.outputs)
    return oc.Fit(replace(record, thinned_draws=cut(record.thinned_draws), outputs=outputs), fit.model)


if __name__ == "__main__":
    fixture_directory = Path(__file__).parent / f"version-{FORMAT_VERSION}"
    fixture_directory.mkdir()
    expected = {}
    for name, arguments in build_problems().items():
        fit = truncate_draws(oc.calibrate(**arguments, ess=50, seed=1))
        fit.save(fixture_directory / f"{name}.nc", overwrite=True)
        expected[name] = compute_reported_values(fit)
    (fixture_directory / "answers.json").write_text(json.dumps(expected, indent=1) + "\n")
