"""Opening the saved fit that a command names."""

from pathlib import Path

import orthocal as oc
from orthocal.cli.outputs import FIT_NAME
from orthocal.errors import InputError


def get_fit_path(path: Path) -> Path:
    """Return the path of the saved fit, given that file or its directory."""
    return path / FIT_NAME if path.is_dir() else path


def open_fit(path: Path, model: str | None = None) -> oc.Fit:
    """Load a fit, with the Python function that `model` or the study of that name refers to."""
    if path.suffix.lower() == ".toml":
        raise InputError(
            f"{path} is a study. Give the saved fit that `orthocal fit {path} --out DIRECTORY` writes."
        )
    if model is None:
        return oc.load(get_fit_path(path))
    from orthocal.cli.flags import Flags, open_study
    from orthocal.cli.models import load_function

    if not model.lower().endswith(".toml"):
        return oc.load(get_fit_path(path), load_function(model, Path()))
    study = open_study(Path(model), Flags())
    return oc.load(get_fit_path(path), study.load_model() if study.settings.model.function else None)
