"""The commands. Their docstrings are the help, and each imports what it needs so that the help is quick."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cyclopts import App, Parameter

import orthocal as oc
from orthocal.cli.console import print_fit, print_json, print_to_stderr
from orthocal.cli.flags import Flags, open_study, parse_flag_priors
from orthocal.errors import InputError

if TYPE_CHECKING:
    from orthocal.cli.study import Study

_NO_FLAGS = Flags()


def build_application() -> App:
    """Return the command-line parser."""
    app = App(
        name="orthocal",
        help="Calibrate an imperfect model against measurements.\n\n"
        "orthocal fit drops.csv --y time_s --model 'sqrt(2*height_m/g)' --param g=6:14",
        version=oc.__version__,
        default_parameter=Parameter(negative=(), show_default=False, json_list=False, json_dict=False),
        help_format="plaintext",
    )
    commands: list[Callable[..., Any]] = [fit, init, check, predict, compare, summary, report, design]
    for index, command in enumerate(commands):
        app.command(command, sort_key=index)
    return app


def fit(
    file: Path,
    /,
    *,
    flags: Flags = _NO_FLAGS,
    out: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
) -> int:
    """Calibrate a model, and print the result.

    Parameters
    ----------
    file
        A table of measurements, or a study (.toml) whose settings the flags override.
    out
        A directory for the saved fit and its report.
    overwrite
        Discard an earlier result in that directory. By default it is kept under a numbered name.
    json
        Print the result as JSON.
    """
    from orthocal.cli.outputs import validate_output_directory, write_results

    study = open_study(file, flags)
    out = out or study.output_directory
    if out:
        validate_output_directory(out)
    with redirect_stdout(sys.stderr):  # a model's own printing must not mix with the result
        arguments = study.build_arguments()
        print_to_stderr(*study.notes)
        with study.open_executor() as executor:
            result = study.attach_units(oc.calibrate(**arguments, executor=executor))
    try:
        return print_fit(result, as_json=json)
    finally:  # even if standard output is a closed pipe
        if out:
            with redirect_stdout(sys.stderr):
                write_results(result, out, overwrite=overwrite)


def init(
    table: Path,
    /,
    *,
    y: str | None = None,
    x: list[str] | None = None,
    out: Path = Path("study.toml"),
    overwrite: bool = False,
    sheet: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
) -> None:
    """Write a commented study to start from.

    Parameters
    ----------
    table
        The measurements.
    y
        The measured column. Default: the last one that holds numbers.
    x
        An input column; repeat it for several. Default: the other columns of numbers.
    out
        The study to write. Default: study.toml.
    overwrite
        Replace it if it exists.
    sheet
        The workbook's sheet.
    decimal
        The table's decimal mark, if it is ambiguous.
    encoding
        The table's code page, if it is not UTF-8, UTF-16 or Windows-1252.
    """
    from orthocal.cli.outputs import create_output, require_new_file
    from orthocal.cli.study_template import render_study_template
    from orthocal.tables import Layout

    if out.suffix.lower() != ".toml":
        raise InputError(f"--out is {out}. A study's name must end in .toml.")
    require_new_file(out, overwrite=overwrite)
    text = render_study_template(table, out.parent, x or [], y, Layout(sheet, decimal, encoding))
    with create_output(out, overwrite=overwrite) as staged_path:
        staged_path.write_text(text, encoding="utf-8")
    print(f"Wrote {out}. Put your model in it, then run `orthocal check {out}` and `orthocal fit {out}`.")


def check(file: Path, /, *, flags: Flags = _NO_FLAGS) -> None:
    """Validate a study, try its model, and estimate the cost of a fit.

    Parameters
    ----------
    file
        A study (.toml), or a table of measurements with flags as for fit.
    """
    from orthocal.cli.study_check import check_study

    study = open_study(file, flags)
    with redirect_stdout(sys.stderr):
        lines = check_study(study)
    print(*study.notes, *lines, "The study is valid.", sep="\n")


def predict(
    saved: Path,
    table: Path | None = None,
    /,
    *,
    at: list[str] | None = None,
    what: Literal["reality", "model", "bias", "measurement"] = "reality",
    level: float = 0.95,
    draws: int | None = None,
    model: str | None = None,
    out: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
    sheet: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
) -> None:
    """Predict from a saved fit, as CSV.

    Parameters
    ----------
    saved
        A saved fit, or the directory that holds it.
    table
        The inputs to predict at. Default: the measured ones.
    at
        In place of a table, INPUT=1,2,5 or INPUT=LOW:HIGH:COUNT. Several inputs give every combination.
    what
        Default: reality, which is the model plus its bias.
    level
        The intervals' probability. Default: 0.95.
    draws
        The maximum number of draws to use.
    model
        For a Python model at new inputs: FILE.py:FUNCTION, or the study that names it.
    out
        A .csv or .tsv file to write.
    overwrite
        Replace it if it exists.
    json
        Print the columns as JSON.
    sheet
        The workbook's sheet.
    decimal
        The table's decimal mark, if it is ambiguous.
    encoding
        The table's code page, if it is not UTF-8, UTF-16 or Windows-1252.
    """
    from orthocal.cli.outputs import emit_table, require_new_file
    from orthocal.cli.prediction_table import build_prediction_columns, read_prediction_inputs
    from orthocal.cli.saved_fits import open_fit
    from orthocal.tables import Layout

    if not 0 < level < 1:
        raise InputError(f"--level is {level:g}. Give a probability between 0 and 1, such as 0.95.")
    require_new_file(out, overwrite=overwrite)
    with redirect_stdout(sys.stderr):
        result = open_fit(saved, model)
        x = read_prediction_inputs(
            result.record.input_space, table, at or [], Layout(sheet, decimal, encoding)
        )
        columns = build_prediction_columns(result, x, what=what, level=level, draws=draws)
    emit_table(columns, out, overwrite=overwrite, as_json=json)


def compare(*saved: Path, json: bool = False) -> None:
    """Rank saved fits of the same measurements by how well they predict.

    Parameters
    ----------
    saved
        Two or more saved fits, or the directories that hold them.
    json
        Print the ranking as JSON.
    """
    from orthocal.cli.saved_fits import open_fit

    if len(set(saved)) < 2:
        raise InputError("Name two or more saved fits, as in `orthocal compare first.nc second.nc`.")
    ranking = oc.compare({str(path): open_fit(path) for path in saved})
    if json:
        print_json({"best": ranking.best, "fits": dict(ranking)})
    else:
        print(ranking)


def summary(saved: Path, /, *, json: bool = False) -> int:
    """Print a saved fit's result again.

    Parameters
    ----------
    saved
        A saved fit, or the directory that holds it.
    json
        Print the result as JSON.
    """
    from orthocal.cli.saved_fits import open_fit

    return print_fit(open_fit(saved), as_json=json)


def report(
    saved: Path, /, *, out: Path | None = None, overwrite: bool = False, model: str | None = None
) -> None:
    """Write a saved fit's HTML report.

    Parameters
    ----------
    saved
        A saved fit, or the directory that holds it.
    out
        The page to write. Default: the fit's name, with .html.
    overwrite
        Discard a different file of that name. By default it is kept under a numbered name.
    model
        A Python model, to draw it between the measurements: FILE.py:FUNCTION, or the study that names it.
    """
    from orthocal.cli.outputs import write_report
    from orthocal.cli.saved_fits import get_fit_path, open_fit

    out = out or get_fit_path(saved).with_suffix(".html")
    with redirect_stdout(sys.stderr):
        write_report(open_fit(saved, model), out, overwrite=overwrite)
    print(f"Wrote {out}.")


def design(
    file: Path | None = None,
    /,
    *,
    flags: Flags = _NO_FLAGS,
    size: int | None = None,
    per_input: bool = False,
    out: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Choose the next simulator runs, given the finished ones, as CSV.

    Parameters
    ----------
    file
        A study (.toml) or a table of measurements. The first runs need only --param.
    size
        How many runs. Default: ten for each parameter at first, then 8.
    per_input
        Choose each run's inputs too, for a simulator that gives one point a run.
    out
        A .csv or .tsv file to write.
    overwrite
        Replace it if it exists.
    json
        Print the columns as JSON.
    """
    from orthocal.cli.outputs import emit_table, require_new_file

    require_new_file(out, overwrite=overwrite)
    if file is None:
        runs = oc.design(parse_flag_priors(flags), size, per_input=per_input, seed=flags.seed)
    else:
        study = open_study(file, flags, needs_model=False)
        runs = oc.design(study.priors, size, **_build_design_arguments(study, per_input=per_input))
        print_to_stderr(*study.notes)
    print_to_stderr(runs.attrs["advice"])
    emit_table({name: runs[name].to_numpy() for name in runs}, out, overwrite=overwrite, as_json=json)


def _build_design_arguments(study: Study, *, per_input: bool) -> dict[str, Any]:
    settings = study.settings
    arguments = study.build_shared_arguments() if settings.data.file else {"seed": settings.seed}
    return arguments | {"runs": study.load_runs(), "per_input": per_input or bool(settings.model.per_input)}
