"""Conversion between nested dataclasses and a JSON structure with one block of array bytes.

Unpacking follows the type annotations of the requested class. The structure never names a class, so a file cannot
choose what is constructed.
"""

import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import EnumType
from inspect import isabstract
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

# For each class, a map from stored key to field name.
type Schema = Mapping[type, Mapping[str, str]]


def pack(value: object, schema: Schema) -> tuple[bytes, bytes]:
    """Return the structure of `value` as JSON, and the array bytes that the structure points into."""
    block = io.BytesIO()

    def encode_item(item: Any) -> Any:
        if is_dataclass(item):
            return {key: getattr(item, name) for key, name in _get_field_names(type(item), schema).items()}
        if isinstance(item, np.generic):
            return item.item()
        if not isinstance(item, np.ndarray) or item.dtype.kind not in "biufU":
            raise TypeError(f"A record cannot hold {item!r:.60}.")
        # The memory order is stored because it affects the rounding of matrix products.
        order: Literal["C", "F"] = "F" if item.flags.fnc else "C"
        descriptor = {"dtype": item.dtype.str, "shape": item.shape, "order": order, "start": block.tell()}
        block.write(item.tobytes(order))
        return descriptor

    return json.dumps(value, default=encode_item).encode(), block.getvalue()


def unpack[T](root_class: type[T], structure: Any, block: memoryview, schema: Schema) -> T:
    """Invert `pack`, given the parsed JSON. Raise `ValueError` if `structure` does not match `root_class`."""
    try:
        return _Decoder(block, schema).decode_item(root_class, structure)
    except (TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _get_field_names(data_class: Any, schema: Schema) -> dict[str, str]:
    """Return the map from stored key to field name, in field order. Raise `TypeError` if a field has no key."""
    keys = {name: key for key, name in schema.get(data_class, {}).items()}
    names = [field.name for field in fields(data_class) if field.init]
    if missing_names := [name for name in names if name not in keys]:
        raise TypeError(f"The schema has no key for the fields {missing_names} of {data_class.__name__}.")
    return {keys[name]: name for name in names}


@dataclass(frozen=True)
class _Decoder:
    block: memoryview
    schema: Schema

    def decode_item(self, annotation: Any, data: Any) -> Any:
        origin, arguments = _resolve_origin(annotation), get_args(annotation)
        if origin is Union:
            member = next((member for member in arguments if self._matches_type(member, data)), NoneType)
            return self.decode_item(member, data)
        if isabstract(annotation):
            return self.decode_item(self._find_implementation(annotation, data), data)
        if isinstance(annotation, EnumType):
            return annotation(data)
        if not self._matches_type(annotation, data):
            raise ValueError(f"{data!r:.60} is not of type {getattr(annotation, '__name__', annotation)}")
        if is_dataclass(annotation):
            hints, names = get_type_hints(annotation), _get_field_names(annotation, self.schema)
            return origin(**{names[key]: self.decode_item(hints[names[key]], data[key]) for key in data})
        if origin is np.ndarray:
            flat = np.frombuffer(self.block, np.dtype(data["dtype"]), math.prod(data["shape"]), data["start"])
            return flat.reshape(data["shape"], order=data["order"]).copy("K")
        if origin is dict:
            return {key: self.decode_item(arguments[1], item) for key, item in data.items()}
        if origin in (tuple, list):
            item_types = arguments[:1] * len(data) if origin is list or arguments[-1] is ... else arguments
            return origin(map(self.decode_item, item_types, data, strict=True))
        return data

    def _find_implementation(self, interface: type, data: Any) -> type:
        """Return the schema's subclass of `interface` that has exactly the keys of `data`."""
        for candidate, keys in self.schema.items():
            if issubclass(candidate, interface) and keys.keys() == data.keys():
                return candidate
        raise ValueError(f"{data!r:.60} is not of type {interface.__name__}")

    def _matches_type(self, annotation: Any, data: Any) -> bool:
        origin = _resolve_origin(annotation)
        if is_dataclass(annotation):
            return isinstance(data, dict) and data.keys() <= _get_field_names(annotation, self.schema).keys()
        if origin is Literal:
            return data in get_args(annotation)
        return isinstance(data, {np.ndarray: dict, tuple: list, float: int | float}.get(origin, origin))


def _resolve_origin(annotation: Any) -> Any:
    """Return the unsubscripted type of `annotation`, looking through aliases such as NumPy's `NDArray`."""
    origin = get_origin(annotation) or annotation
    return _resolve_origin(origin.__value__) if hasattr(origin, "__value__") else origin
