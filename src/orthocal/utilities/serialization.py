"""Pickling the user's model for another process, which may be unable to import it."""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cloudpickle

from orthocal.errors import InputError
from orthocal.utilities.installation import is_installed

_CACHE_WRAPPER_TYPE = type(functools.cache(len))


class _ModelPickler(cloudpickle.Pickler):
    """Extends cloudpickle to `functools.cache` wrappers, which it always pickles by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHE_WRAPPER_TYPE) and not _is_importable(value):
            return _add_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _is_importable(function: Any) -> bool:
    by_value_modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ not in by_value_modules and "<" not in getattr(function, "__qualname__", "<")


def _add_cache(function: Callable[..., Any], cache_parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**cache_parameters)(function)


def serialize_function(function: Callable[..., Any]) -> bytes:
    buffer = io.BytesIO()
    _ModelPickler(buffer).dump(function)
    return buffer.getvalue()


def serialize_with_user_modules(function: Callable[..., Any]) -> bytes:
    """Include the user's top-level modules by value: a worker may lack their files or find them edited."""
    modules = _list_user_modules()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        # A module that holds an unpicklable object has to be imported by the worker instead.
        with contextlib.suppress(Exception):
            return serialize_function(function)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return serialize_function(function)


def _list_user_modules() -> list[ModuleType]:
    excluded_names = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return [
        module
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType and name not in excluded_names and vars(module).get("__name__") == name
        if not vars(module).get("__package__") and str(path := vars(module).get("__file__")).endswith(".py")
        if not is_installed(str(path))
    ]


@dataclass(frozen=True)
class _PortableFunction:
    """A callable that the standard `pickle` module serializes through `serialize_function`."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _deserialize_function, (serialize_function(self.function),)
        except Exception as error:
            raise InputError(
                f"The model cannot be pickled for the executor's processes ({error}). Create that object "
                "inside the function, or omit executor."
            ) from error


# Successive tasks in a worker then share the model's own caches, as they do when it is imported.
@functools.lru_cache(maxsize=4)
def _deserialize_function(content: bytes) -> Any:
    return pickle.loads(content)


def make_portable(function: Callable[..., Any], executor: Executor | None) -> Callable[..., Any]:
    """Return a `function` that `executor` can send to its workers, even if it is a lambda or a closure."""
    return function if isinstance(executor, ThreadPoolExecutor | None) else _PortableFunction(function)
