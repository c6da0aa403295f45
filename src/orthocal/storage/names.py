"""Legal netCDF variable names, by the rules of `NC_check_name` in the netCDF C library."""

import itertools
import unicodedata
from collections.abc import Collection

# NC_MAX_NAME is 256 bytes; the remainder is for a suffix that makes the name unique.
_MAX_NAME_BYTES = 240
# The library strips this prefix from the names that it reads.
_INTERNAL_PREFIX = "_nc4_non_coord_"


def assign_legal_names(names: Collection[str], reserved: Collection[str]) -> dict[str, str]:
    """Map `names` to distinct legal names outside `reserved`. A name that is already usable maps to itself."""
    assigned = {name: name for name in names if name == _sanitise_name(name) and name not in reserved}
    used = {*reserved, *assigned}
    for name in names:
        if name not in assigned:
            stem = _sanitise_name(name)
            suffixes = itertools.chain(["", "_"], (f"_{number}" for number in itertools.count(2)))
            assigned[name] = next(stem + suffix for suffix in suffixes if stem + suffix not in used)
            used.add(assigned[name])
    return assigned


def replace_unprintable(text: str) -> str:
    """Return `text` with an underscore for each unprintable character."""
    return "".join(character if character.isprintable() else "_" for character in text)


def _sanitise_name(name: str) -> str:
    # A slash separates groups, so U+2215 DIVISION SLASH replaces it.
    name = unicodedata.normalize("NFC", replace_unprintable(name).replace("/", "∕"))
    first = name[:1]
    if (first.isascii() and not first.isalnum() and first != "_") or name.startswith(_INTERNAL_PREFIX):
        name = "_" + name
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").rstrip(" ")
