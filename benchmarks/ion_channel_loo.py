"""Leave-one-out on the sodium-channel data, by refitting with the loss's domain held fixed.

    python -m benchmarks.ion_channel_loo ../shared/data/ion_channel/ion_channel.csv

Each refit marks one measurement as not measured and predicts it. `fit.loo()`, which needs no refit, is
printed beside the refits.
"""

import argparse
import time

import numpy as np

import orthocal as oc
from benchmarks.problems import ION_CHANNEL_PARAMS, ion_channel
from orthocal.utilities.formatting import format_text_table


def calibrate_channel(x, y, bias, seed):
    loss = oc.Loss(over=(x.min(), x.max()))
    return oc.calibrate(ion_channel, x, y, ION_CHANNEL_PARAMS, bias=bias, loss=loss, seed=seed)


def predict_by_refitting(x, y, bias, seed):
    """For each measurement: the model's mean, and the mean and 95% interval of model plus bias plus noise."""
    folds, unconverged_count = [], 0
    for row in range(len(x)):
        fit = calibrate_channel(x, np.where(np.arange(len(x)) == row, np.nan, y), bias, seed)
        band = fit.predict(x[[row]], "measurement")
        folds.append(np.concatenate([fit.predict(x[[row]], "model").mean, band.mean, *band.interval()]))
        unconverged_count += not fit.converged
    return np.transpose(folds), f"{unconverged_count} not converged"


def predict_without_refitting(x, y, bias, seed):
    loo = calibrate_channel(x, y, bias, seed).loo()
    predictions = loo.model.mean, loo.corrected.mean, loo.corrected.low, loo.corrected.high
    return predictions, f"{(~loo.is_reliable).sum()} unreliable"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the path of ion_channel.csv")
    parser.add_argument("--bias", nargs="+", default=["orthogonal", "koh", "none"])
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    x, y = np.loadtxt(arguments.data, delimiter=",", skiprows=1, unpack=True)
    rows = []
    for bias in arguments.bias:
        for name, method in {"refits": predict_by_refitting, "fit.loo()": predict_without_refitting}.items():
            start = time.process_time()
            (model, corrected, low, high), status = method(x, y, bias, arguments.seed)
            errors = (
                f"{np.mean(np.abs(difference)):.5f}" for difference in (y - model, y - corrected, high - low)
            )
            covered = f"{((low <= y) & (y <= high)).sum()} of {len(y)}"
            rows.append([f"{bias}, {name}", *errors, covered, f"{time.process_time() - start:.1f}", status])
    print(format_text_table(["", "error, model", "with bias", "95% width", "covered", "CPU s", ""], rows))


if __name__ == "__main__":
    main()
