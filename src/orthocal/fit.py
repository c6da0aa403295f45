"""`Fit`: the result of a calibration."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orthocal.errors import InputError, suggest_name
from orthocal.models.base import Model
from orthocal.models.direct import DirectModel
from orthocal.report.summary import format_summary
from orthocal.results.band import Band
from orthocal.results.estimates import Estimate, compute_estimate
from orthocal.results.model_check import ReferenceValues, compute_reference_values, describe_model_change
from orthocal.results.prediction import predict_bands
from orthocal.results.record import FitWarning, Record
from orthocal.utilities.arrays import FloatArray
from orthocal.utilities.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from xarray import DataTree

    from orthocal.diagnostics.leave_one_out.estimator import LeaveOneOut
    from orthocal.diagnostics.sensitivity import Sensitivity


class Fit:
    """The posterior of a calibration. Print it for a summary."""

    def __init__(self, record: Record, model: Model, reference: ReferenceValues | None = None) -> None:
        self.record = record
        self.model = model
        # A formula, an emulator and a saved table cannot change. A Python function can read mutable state.
        if reference is None and isinstance(model, DirectModel) and not record.formulas:
            reference = compute_reference_values(record, model)
        self._reference = reference

    def _get_verified_model(self) -> Model:
        """Return the model, or raise an `InputError` if its values have changed since the calibration."""
        if self._reference and (change := describe_model_change(self.record, self.model, self._reference)):
            raise InputError(
                f"The model ({self.record.model_description}) has changed since it was calibrated: {change}. "
                "It probably reads a global variable, loop variable, attribute or file that now has another value. "
                "Restore that value, or calibrate again with the value bound to the function by functools.partial."
            )
        return self.model

    @property
    def draws(self) -> dict[str, FloatArray]:
        """Each parameter's draws (chain, draw), and any inferred "noise_sd", on the scale of the transform."""
        return self.record.draws

    @property
    def hyperparameters(self) -> dict[str, FloatArray]:
        """The draws of the bias's inferred sd and lengthscales."""
        return self.record.hyperparameters

    @property
    def warnings(self) -> list[FitWarning]:
        """The diagnostic warnings. Each has a `code`, and prints as a sentence with a remedy."""
        return list(self.record.warnings)

    @property
    def converged(self) -> bool:
        """Whether the sampler reached the target ESS and R-hat."""
        return self.record.is_converged

    def estimates(self, level: float = 0.95) -> dict[str, Estimate]:
        """Return the mean, sd, median, interval, ESS and R-hat of each variable in `draws`, by name.

        Args:
            level: the probability of the credible intervals.
        """
        return {name: compute_estimate(self.record, name, level) for name in self.draws}

    def predict(
        self, x: Any = None, what: str = "reality", *, output: str | None = None, draws: int | None = None
    ) -> Band | dict[str, Band]:
        """Predict at new inputs, in the same form as the measured ones; by default at the measured rows.

        Args:
            x: the inputs, or None for the measured rows.
            what: "reality" (model plus bias), "model", "bias", or "measurement" (reality plus noise).
            output: with several outputs, the one to return. Otherwise the result maps each name to its band.
            draws: the maximum number of posterior draws to use; fewer are faster.

        Returns:
            A `Band`, or a dict of them by output name.
        """
        names = [stored.name for stored in self.record.outputs]
        if output is not None and output not in names:
            raise InputError(f"output is {output!r}. {suggest_name(str(output), names)}")
        with Progress() as progress:
            progress.set_status("Predicting")
            bands = predict_bands(self.record, self._get_verified_model(), x, what, draws)
        return bands if output is None and len(names) > 1 else bands[output or names[0]]

    def loo(self) -> "LeaveOneOut":
        """Return the leave-one-out cross-validation of the model, alone and with its bias."""
        from orthocal.diagnostics.leave_one_out.estimator import compute_leave_one_out

        return compute_leave_one_out(self.record, self._get_verified_model())

    def sensitivity(self) -> "Sensitivity":
        """Return each parameter's Sobol indices under the prior."""
        from orthocal.diagnostics.sensitivity import compute_sensitivity

        return compute_sensitivity(self.record, self._get_verified_model())

    def plot(
        self,
        kind: str = "overview",
        names: str | Sequence[str] | None = None,
        *,
        level: float = 0.95,
        figure: Any = None,
    ) -> "Figure":
        """Draw a Matplotlib figure. Call its `show` or `savefig`; a notebook displays it.

        Args:
            kind: "overview", "fit", "bias", "posteriors", "pairs", "residuals", "loo", "traces" or "emulator".
            names: the outputs and parameters to show; by default, all.
            level: the probability of every band and interval.
            figure: an empty figure or subfigure to draw in and return, such as `pyplot.figure()`.
        """
        from orthocal.report.plots import draw_plot

        return draw_plot(self.record, self._get_verified_model(), kind, names, level, figure)

    def report(self, path: str | PathLike[str]) -> Path:
        """Write a self-contained HTML report, and return its path.

        Args:
            path: the file to write.
        """
        from orthocal.report.page import write_report

        with Progress() as progress:
            progress.set_status("Writing the report")
            return write_report(self.record, self._get_verified_model(), path)

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the fit as one netCDF file, which `load` and ArviZ open.

        Args:
            path: the file to write.
            overwrite: whether to replace a file that holds a different result.
        """
        from orthocal.storage.netcdf import save_fit

        save_fit(self.record, self._get_verified_model(), path, overwrite)

    def to_arviz(self) -> "DataTree":
        """Return the fit as an xarray `DataTree` with ArviZ's groups."""
        from orthocal.storage.arviz import to_datatree

        return to_datatree(self.record)

    def __repr__(self) -> str:
        return format_summary(self.record)

    def _repr_html_(self) -> str:
        from orthocal.report.answer import render_template

        return render_template("answer.html", self.record)
