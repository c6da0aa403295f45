"""The [model] of a study as the object that `calibrate` takes."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orthocal as oc
from orthocal.cli import schema
from orthocal.errors import InputError, suggest_name


def load_function(reference: str, directory: Path) -> Callable[..., Any]:
    """Import the function that `file.py:name` (relative to `directory`) or `package.module:name` refers to."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{reference!r} must name a file and a function in it, as in model.py:fall_time.")
    if source.endswith(".py") and not (directory / source).is_file():
        raise InputError(f"There is no file {directory / source}. Check the path.")
    # For the module, or for the files beside it that it imports. Last, so that none of them shadows a library.
    sys.path.append(str((directory / source).resolve().parent))
    try:
        module = (
            _import_file(directory / source) if source.endswith(".py") else importlib.import_module(source)
        )
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        line = f" at line {frames[0].lineno}" if frames else ""
        raise InputError(f"Importing {source} failed{line}: {type(error).__name__}: {error}") from error
    functions = {key: item for key, item in vars(module).items() if callable(item)}
    if name not in functions:
        raise InputError(f"{source} has no function {name!r}. {suggest_name(name, functions)}")
    return functions[name]


def _import_file(path: Path) -> Any:
    import cloudpickle

    path = path.resolve()
    # The name cannot shadow a library, as a file called code.py or signal.py otherwise would.
    name = f"orthocal_study_{path.stem}"
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it by that name
    return module


def build_model(model: schema.Model, directory: Path) -> Any:
    """Return the model that [model] specifies. `Study` reads run tables, which need the column names."""
    if model.function is not None:
        return load_function(model.function, directory)
    if model.command is not None:
        return oc.Command(model.command, base=directory, **model.options)
    if model.umbridge is not None:
        return oc.UMBridge(model.umbridge, **model.options)
    return model.formula
