"""The files that commands write. No existing file is lost without `--overwrite`, even to a concurrent command."""

import filecmp
import itertools
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import orthocal as oc
from orthocal.cli.console import print_json, print_to_stderr
from orthocal.errors import InputError
from orthocal.utilities.arrays import ColumnArray
from orthocal.utilities.files import (
    commit_file,
    lock_directory,
    replace_atomically,
    stage_file,
    validate_file_path,
)

FIT_NAME = "fit.nc"


def require_new_file(path: Path | None, *, overwrite: bool) -> None:
    """Raise `InputError` if `path` exists and `overwrite` is false."""
    if path is not None and path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name with --out, or replace it with --overwrite.")


def create_output(path: Path, *, overwrite: bool) -> AbstractContextManager[Path]:
    """Return a context that writes `path` atomically, refusing a file that has appeared in the meantime."""
    return replace_atomically(path, before_replace=lambda: require_new_file(path, overwrite=overwrite))


def emit_table(
    columns: Mapping[str, ColumnArray], out: Path | None, *, overwrite: bool, as_json: bool
) -> None:
    """Write `columns` to the file `out`, or print them if it is None."""
    from orthocal.tables import format_table, write_table

    if out:
        with create_output(out, overwrite=overwrite) as staged_path:
            write_table(staged_path, columns)
        print_to_stderr(f"Wrote {out}.")
    if as_json:
        print_json(columns)
    elif not out:
        print(format_table(columns), end="", flush=True)


def validate_output_directory(output_directory: Path) -> None:
    """Raise `InputError` unless a fit and its report can be written in `output_directory`. Create nothing."""
    if output_directory.suffix.lower() in (".nc", ".html", ".json", ".csv") and not output_directory.is_dir():
        raise InputError(
            f"--out is {output_directory}. Give a directory, in which {FIT_NAME} and its report are written."
        )
    try:
        ancestors = (output_directory, *output_directory.absolute().parents)
        tempfile.TemporaryFile(dir=next(filter(Path.exists, ancestors))).close()
    except OSError as error:
        raise InputError(
            f"Cannot write in {output_directory}: {error.strerror}. Choose another directory for --out."
        ) from None
    validate_file_path(output_directory / FIT_NAME)
    validate_file_path(_get_report_path(output_directory / FIT_NAME))


def write_results(fit: oc.Fit, output_directory: Path, *, overwrite: bool) -> None:
    """Write fit.nc and then fit.html, so that a failure while drawing the report cannot lose the fit."""
    fit_path = output_directory / FIT_NAME
    with stage_file(fit_path) as staged_path:
        fit.save(staged_path)
        with lock_directory(output_directory):
            backup_paths = _retire_previous_fit(fit, fit_path, overwrite=overwrite)
            commit_file(staged_path, fit_path)
    _print_backups(backup_paths)
    with stage_file(_get_report_path(fit_path)) as staged_path:
        fit.report(staged_path)
        with lock_directory(output_directory):
            current_path = _find_saved_fit(fit, fit_path)
            if current_path is None:
                print_to_stderr(f"Wrote {fit_path}, which another process has since replaced.")
                return
            backup_paths = _commit_report(staged_path, _get_report_path(current_path), overwrite=overwrite)
    _print_backups(backup_paths)
    print_to_stderr(f"Wrote {current_path} and {_get_report_path(current_path)}.")


def write_report(fit: oc.Fit, report_path: Path, *, overwrite: bool) -> None:
    """Write the report. Unless `overwrite` is true, a different file there is kept under a numbered name."""
    with stage_file(report_path) as staged_path:
        fit.report(staged_path)
        with lock_directory(report_path.parent):
            backup_paths = _commit_report(staged_path, report_path, overwrite=overwrite)
    _print_backups(backup_paths)


def _get_report_path(fit_path: Path) -> Path:
    return fit_path.with_suffix(".html")


def _retire_previous_fit(fit: oc.Fit, fit_path: Path, *, overwrite: bool) -> dict[Path, Path]:
    """Back up another fit and its report, or delete the report, which must not stay beside `fit`."""
    from orthocal.storage.netcdf import contains_fit

    if overwrite:
        _get_report_path(fit_path).unlink(missing_ok=True)
        return {}
    return {} if contains_fit(fit_path, fit.record) else _back_up_files(fit_path, _get_report_path(fit_path))


def _find_saved_fit(fit: oc.Fit, fit_path: Path) -> Path | None:
    """Return the file that now holds `fit`: a concurrent command may have given it a numbered name."""
    from orthocal.storage.netcdf import contains_fit

    backups = fit_path.parent.glob(f"{fit_path.stem}-[0-9]*{fit_path.suffix}")
    newest_first = sorted(backups, key=lambda path: (len(path.name), path.name), reverse=True)
    return next((path for path in (fit_path, *newest_first) if contains_fit(path, fit.record)), None)


def _commit_report(staged_path: Path, report_path: Path, *, overwrite: bool) -> dict[Path, Path]:
    is_different = report_path.exists() and not filecmp.cmp(staged_path, report_path, shallow=False)
    backup_paths = _back_up_files(report_path) if is_different and not overwrite else {}
    commit_file(staged_path, report_path)
    return backup_paths


def _back_up_files(*paths: Path) -> dict[Path, Path]:
    """Rename those of `paths` that exist, with a number that no fit or report uses, and return the new paths."""
    suffixes = {".nc", ".html", *(path.suffix for path in paths)}
    candidates = (paths[0].with_stem(f"{paths[0].stem}-{number}") for number in itertools.count(1))
    numbered_path = next(
        path
        for path in candidates
        if not any(os.path.lexists(path.with_suffix(suffix)) for suffix in suffixes)
    )
    backup_paths = {path: numbered_path.with_suffix(path.suffix) for path in paths if path.is_file()}
    for path, backup_path in backup_paths.items():
        shutil.move(path.resolve(), backup_path)
    return backup_paths


def _print_backups(backup_paths: Mapping[Path, Path]) -> None:
    """Call this after the commit: printing raises if standard error is a closed pipe."""
    print_to_stderr(
        *(f"The previous {path} is kept as {backup_path}." for path, backup_path in backup_paths.items())
    )
