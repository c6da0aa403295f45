"""Write CSV and TSV files whose text cells a spreadsheet does not evaluate."""

import csv
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from orthocal.errors import InputError
from orthocal.utilities.files import replace_atomically

# A spreadsheet may split a line at any of these separators, depending on its locale, and then evaluates a cell
# that starts with = + - or @. An apostrophe in front keeps the cell as text.
_FORMULA_START = re.compile(r"""(^|[;\t\r\n])(?=[\s"']*[-=+@])""")
_ESCAPED_START = re.compile(r"""(^|[;\t\r\n])'(?=[\s"']*[-=+@])""")


def unescape_text(text: str) -> str:
    """Return `text` without the apostrophes that `format_table` inserts."""
    return _ESCAPED_START.sub(r"\1", text)


def _escape_text(text: str) -> str:
    return _FORMULA_START.sub(r"\1'", text)


def _format_cells(column: ArrayLike) -> list[object]:
    cells = np.asarray(column).tolist()
    return [_escape_text(cell) if isinstance(cell, str) else None if cell != cell else cell for cell in cells]


def format_table(columns: Mapping[str, ArrayLike], separator: str = ",") -> str:
    """Return delimited text in which floats round-trip exactly and NaN is an empty cell.

    Args:
        columns: arrays of equal length, by heading.
        separator: the field separator.
    """
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerow(map(_escape_text, columns))
    writer.writerows(zip(*map(_format_cells, columns.values()), strict=True))
    return text.getvalue()


def write_table(path: str | os.PathLike[str], columns: Mapping[str, ArrayLike]) -> None:
    """Write a table atomically.

    Args:
        path: the file to create or replace. It is tab-separated if its suffix is .tsv, and otherwise CSV.
        columns: arrays of equal length, by heading.
    """
    suffix = Path(path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"Cannot write {path}: tables are written as .csv or .tsv, which spreadsheets open.")
    text = format_table(columns, "\t" if suffix == ".tsv" else ",")
    with replace_atomically(path) as temporary_path:
        # Excel reads UTF-8 only after a byte-order mark, which some other parsers reject.
        temporary_path.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig"))
