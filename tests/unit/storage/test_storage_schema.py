"""The stored keys, their migrations and the packing of dataclasses."""

import json
import math
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from inspect import isabstract
from typing import get_args, get_type_hints

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from orthocal.data.measurements import Output
from orthocal.noise.gaussian import InferredNoise, KnownNoise, RelativeNoise
from orthocal.noise.outliers import Outliers
from orthocal.noise.specification import INDEPENDENT_NOISE
from orthocal.storage.migrations import MIGRATIONS, migrate_structure
from orthocal.storage.netcdf import read_fit
from orthocal.storage.packing import pack, unpack
from orthocal.storage.schema import FORMAT_VERSION, SCHEMA, SavedFit
from orthocal.utilities.arrays import FloatArray
from tests.support.paths import TESTS_DIRECTORY
from tests.support.saved_fits import assert_same

FIXTURE_PATHS = sorted((TESTS_DIRECTORY / "saved").glob("version-*/*.nc"))
for_each_fixture = pytest.mark.parametrize(
    "path", FIXTURE_PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def collect_dataclasses(annotation):
    if isabstract(annotation):
        return set().union(*map(collect_dataclasses, annotation.__subclasses__()))
    if is_dataclass(annotation):
        return {annotation}.union(*map(collect_dataclasses, get_type_hints(annotation).values()))
    return set().union(*map(collect_dataclasses, get_args(annotation)))


def test_the_schema_lists_every_field_of_every_saved_class_once():
    expected = {
        data_class: sorted(field.name for field in fields(data_class) if field.init)
        for data_class in collect_dataclasses(SavedFit)
    }
    assert {data_class: sorted(keys.values()) for data_class, keys in SCHEMA.items()} == expected


def test_every_earlier_version_has_a_migration():
    assert list(MIGRATIONS) == list(range(1, FORMAT_VERSION))


def read_raw_file(path):
    with h5py.File(path) as file:
        group = file["orthocal"]
        version = group.attrs["format_version"].item()
        return version, json.loads(group["structure"][:].tobytes()), group["arrays"][:].tobytes()


def collect_key_paths(node, prefix=""):
    if not isinstance(node, dict | list):
        return set()
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {prefix}.union(
        *(collect_key_paths(item, f"{prefix}.{key}") | {f"{prefix}.{key}"} for key, item in items)
    )


@for_each_fixture
def test_migrations_supply_every_current_key_without_dataclass_defaults(path):
    version, structure, _ = read_raw_file(path)
    migrate_structure(structure, version)
    assert collect_key_paths(structure) == collect_key_paths(json.loads(pack(read_fit(path), SCHEMA)[0]))


def matches_stored(stored, loaded, block):
    """Compare raw JSON with a loaded value, using neither the schema nor the migrations.

    An object's values were written in field order, so they must be a subsequence of the loaded fields' values.
    This detects a dropped or swapped value, and still holds after a field is renamed or added.
    """
    if isinstance(loaded, Output) and isinstance(stored, dict) and "noise_shape" in stored:
        return matches_flat_output(stored, loaded, block)
    if is_dataclass(loaded):
        remaining = (getattr(loaded, field.name) for field in fields(loaded))
        return isinstance(stored, dict) and all(
            any(matches_stored(item, value, block) for value in remaining) for item in stored.values()
        )
    if isinstance(loaded, Enum):
        return stored == loaded.value
    if isinstance(loaded, np.ndarray):
        if not isinstance(stored, dict) or stored.get("shape") != list(loaded.shape):
            return False
        expected_bytes = block[stored["start"] : stored["start"] + loaded.nbytes]
        return loaded.dtype.str == stored["dtype"] and loaded.tobytes(stored["order"]) == expected_bytes
    if isinstance(loaded, dict):
        return isinstance(stored, dict) and matches_stored(
            list(map(list, stored.items())), list(loaded.items()), block
        )
    if isinstance(loaded, tuple | list):
        return (
            isinstance(stored, list)
            and len(stored) == len(loaded)
            and all(matches_stored(*pair, block) for pair in zip(stored, loaded, strict=True))
        )
    return type(stored) is type(loaded) and (stored == loaded or (stored != stored and math.isnan(loaded)))


def matches_flat_output(stored, loaded, block):
    """Compare an output of formats 1 to 3, whose noise keys were not nested in one object."""
    noise = loaded.noise
    flattened = {
        "name": loaded.name,
        "values": loaded.values,
        "noise": {InferredNoise: "inferred", KnownNoise: "given", RelativeNoise: "relative"}[type(noise)],
        # Formats 1 to 3 stored NaN and 1 for the keys that did not apply.
        "noise_sd": getattr(noise, "sd", math.nan),
        "noise_shape": noise.scale_factors,
        "signal": getattr(noise, "reference_signal", 1.0),
    }
    return stored.keys() == flattened.keys() and all(
        matches_stored(stored[key], value, block) for key, value in flattened.items()
    )


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(
    "noise_keys",
    [
        {"noise": "inferred", "noise_sd": math.nan, "signal": 1.0},
        {"noise": "given", "noise_sd": 0.25, "signal": 1.0},
        {"noise": "relative", "noise_sd": math.nan, "signal": 7.5},
    ],
    ids=lambda keys: keys["noise"],
)
def test_flat_noise_keys_migrate_into_a_noise_model(version, noise_keys):
    _, structure, block = read_raw_file(TESTS_DIRECTORY / "saved" / f"version-{version}" / "formula.nc")
    stored = structure["record"]["outputs"][0]["measured"]
    stored.update(noise_keys)
    migrated = json.loads(json.dumps(structure))
    migrate_structure(migrated, version)
    loaded = unpack(SavedFit, migrated, memoryview(block), SCHEMA).record.outputs[0].measured
    assert matches_flat_output(stored, loaded, block)
    for change in ({"noise_sd": 1.5}, {"signal": 1.5}, {"noise_shape": stored["values"]}):
        assert not matches_flat_output(stored | change, loaded, block)


@for_each_fixture
def test_every_stored_value_arrives_in_its_field(path):
    _, structure, block = read_raw_file(path)
    assert matches_stored(structure, read_fit(path), block)


@pytest.mark.parametrize("path", [path for path in FIXTURE_PATHS if read_raw_file(path)[0] < 5])
def test_formats_1_to_4_have_independent_normal_noise(path):
    for output in read_fit(path).record.outputs:
        noise = output.measured.noise
        assert (noise.specification, noise.autocorrelation) == (INDEPENDENT_NOISE, None)
        assert_same(noise.outliers, Outliers.create_empty())


def test_the_comparison_detects_swapped_fields(monkeypatch):
    data_class, keys = next(item for item in SCHEMA.items() if "target_ess" in item[1])
    swapped_keys = {**keys, "target_ess": keys["max_rhat"], "max_rhat": keys["target_ess"]}
    monkeypatch.setitem(SCHEMA, data_class, swapped_keys)
    _, structure, block = read_raw_file(FIXTURE_PATHS[0])
    assert not matches_stored(structure, read_fit(FIXTURE_PATHS[0]), block)


def test_classes_absent_from_the_fixtures_migrate_from_version_1():
    _, structure, block = read_raw_file(FIXTURE_PATHS[0].with_name("curves.nc"))
    record = structure["record"]
    record["emulation"]["spending"] = {"budget": 30, "spent": 24, "is_settled": True}
    spans = {"residuals": record["x"], "nodes": record["loss_weights"], "bin_width": 0.5}
    record["outputs"][0]["bias"]["spans"] = spans
    migrated = json.loads(json.dumps(structure))
    migrate_structure(migrated, 1)
    assert matches_stored(structure, unpack(SavedFit, migrated, memoryview(block), SCHEMA), block)


@dataclass
class Leaf:
    values: FloatArray


@dataclass
class Note:
    text: str


@dataclass
class Tree:
    pair: tuple[float, int]
    parts: dict[str, tuple[Leaf | Note | None, ...]]
    is_final: bool


SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
LEAVES = arrays.arrays(st.sampled_from([float, np.int8, bool, np.float32, "U3"]), SHAPES).map(
    lambda a: Leaf(a.T)
)
PARTS = st.lists(LEAVES | st.builds(Note, st.text()) | st.none(), max_size=4).map(tuple)


@given(
    st.builds(Tree, st.tuples(st.floats(), st.integers()), st.dictionaries(st.text(), PARTS), st.booleans())
)
def test_any_record_unpacks_as_it_was_packed(tree):
    schema = {
        Leaf: {"array": "values"},
        Note: {"message": "text"},
        Tree: {name: name for name in get_type_hints(Tree)},
    }
    structure, block = pack(tree, schema)
    assert_same(tree, unpack(Tree, json.loads(structure), memoryview(block), schema))


def test_renaming_a_class_and_its_field_leaves_the_file_unchanged():
    @dataclass
    class Comment:
        body: str

    assert pack(Note("a"), {Note: {"text": "text"}}) == pack(Comment("a"), {Comment: {"text": "body"}})


@pytest.mark.parametrize(
    ("root_class", "structure", "message"),
    [
        (Leaf, {"values": {"dtype": "O", "shape": [1], "order": "C", "start": 0}}, "OBJECT array"),
        (Note, {"text": 1}, "not of type str"),
        (Note, {"__class__": "os.system"}, "not of type Note"),
        (Note, {}, "missing 1 required"),
    ],
)
def test_unpacking_builds_only_what_the_annotations_say(root_class, structure, message):
    with pytest.raises(ValueError, match=message):
        unpack(
            root_class, structure, memoryview(bytes(8)), {Leaf: {"values": "values"}, Note: {"text": "text"}}
        )


@pytest.mark.parametrize("schema", [{}, {Note: {}}])
def test_a_field_without_a_stored_key_is_an_error(schema):
    with pytest.raises(TypeError, match=r"no key for the fields \['text'\] of Note"):
        pack(Note("a"), schema)


def test_a_record_builds_its_measurements_once_and_does_not_store_them():
    saved_fit = read_fit(FIXTURE_PATHS[0])
    expected = pack(saved_fit, SCHEMA)
    assert saved_fit.record.get_measurements() is saved_fit.record.get_measurements()
    assert pack(saved_fit, SCHEMA) == expected
