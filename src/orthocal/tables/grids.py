"""Split a file into candidate grids of cells: one per field separator, or one per worksheet."""

import csv
import io
import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from orthocal.errors import InputError, suggest_name
from orthocal.tables.cells import Row, find_decimal_marks
from orthocal.utilities.arrays import FloatArray

MAX_BYTES = 250_000_000
MAX_SHEET_CELLS = 50_000_000
HEAD_ROW_COUNT = 500

_MAX_HEADER_LINES = 20
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Tables are mostly digits, which leaves too few letters to distinguish legacy code pages.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Fields delimited by any whitespace (a bracketed unit stays with its name), or by two or more spaces.
_WORD_FIELD = re.compile(r'"[^"]*"(?!\S)|\S+(?: [(\[][^\s\d]\S*[)\]])?')
_PHRASE_FIELD = re.compile(r'"[^"]*"(?!\S)|\S+(?: \S+)*')
_HEADER_PREFIX = re.compile(r"^\s*(?:[#%]+|\w+:(?=\s))")
_R_ROW_NAME = re.compile(r'"\d+"([ \t,;|])')


@dataclass(frozen=True)
class Grid:
    """One candidate split of a file into rows and cells.

    Attributes:
        head: the first `HEAD_ROW_COUNT` rows.
        iterate_body: given the header's index in `head`, yields every later row.
        load_numeric_body: returns the same rows as an array, much faster, or None unless all are plain numbers.
        separator: the field separator of a delimited file.
        sheet: the name of a worksheet.
    """

    head: list[Row]
    iterate_body: Callable[[int], Iterator[Row]]
    load_numeric_body: Callable[[int], FloatArray | None] = lambda _: None
    separator: str | None = None
    sheet: str | None = None


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`. Raise `InputError` if it is unreadable or larger than `max_bytes`."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > max_bytes:
        raise InputError(f"is over the limit of {max_bytes // 10**6} MB. Save only what is needed.")
    return content


def read_grids(path: Path, sheet: str | None, encoding: str | None) -> list[Grid]:
    """Return the candidate grids of a file.

    Args:
        path: a text file or workbook.
        sheet: the only worksheet to read, or None for all.
        encoding: as for `decode_text`.
    """
    content = read_bytes(path, MAX_BYTES)
    if content.startswith(_WORKBOOK_SIGNATURES):
        return _read_sheets(content, sheet)
    lines = (
        decode_text(content, encoding).replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    )
    lines[0] = _pad_r_header(lines)
    delimited_grids = [_build_delimited_grid(lines, separator) for separator in ",;\t|"]
    aligned_grids = [_build_aligned_grid(lines, pattern) for pattern in (_WORD_FIELD, _PHRASE_FIELD)]
    return [*filter(None, delimited_grids), *aligned_grids]


def decode_text(content: bytes, encoding: str | None = None) -> str:
    """Return `content` as text. `encoding` is a Python codec name; None means UTF-8, UTF-16 or Windows-1252."""
    if encoding:
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, ValueError) as error:
            raise InputError(f"is not text in encoding={encoding!r} ({error}). Correct `encoding`.") from None
    from charset_normalizer import from_bytes

    # A one-character sample disables the library's text statistics, which prefer Windows-1252 for some short
    # UTF-8 tables. The first encoding in which all of `content` is valid is selected.
    match = from_bytes(content, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise InputError(
            "is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, "
            "or set `encoding` to a table's code page, such as cp1251."
        )
    return str(match)


def _pad_r_header(lines: list[str]) -> str:
    """Return the first line, with an empty heading for the quoted row numbers of R's `write.table`."""
    match = _R_ROW_NAME.match(lines[1]) if len(lines) > 1 and lines[0].startswith('"') else None
    if match is None or not all(line.startswith('"') for line in lines[:HEAD_ROW_COUNT] if line):
        return lines[0]
    try:
        names, first_row = (next(csv.reader([line], delimiter=match[1])) for line in lines[:2])
    except csv.Error:
        return lines[0]
    has_row_names = len(first_row) == len(names) + 1 and first_row[-1]
    return f'""{match[1]}{lines[0]}' if has_row_names else lines[0]


def _build_delimited_grid(lines: list[str], separator: str) -> Grid | None:
    def create_reader(start: int, stop: int | None = None) -> Any:
        terminated_lines = (line + "\n" for line in islice(lines, start, stop))
        return csv.reader(terminated_lines, delimiter=separator, skipinitialspace=True)

    def iterate_body(header_index: int) -> Iterator[Row]:
        reader = create_reader(header_index)
        row_number = header_index + 1
        try:
            column_count, line_number = len(next(reader)), reader.line_num
            for row_number, row in enumerate(reader, header_index + 2):
                line_number += 1
                if reader.line_num != line_number:
                    line_number = reader.line_num
                    _validate_multiline_row(row, row_number, separator, column_count)
                yield row
        except csv.Error:
            raise InputError(
                f"row {row_number + 1} has an unclosed quote or an oversized cell. Correct it."
            ) from None

    # Each line is parsed as the start of a record, so that an unmatched quote in a title affects no other row.
    # A record may span several lines, since spreadsheets allow line breaks in a heading.
    try:
        starts = range(min(HEAD_ROW_COUNT, len(lines)))
        head = [next(create_reader(start, start + _MAX_HEADER_LINES)) for start in starts]
    except csv.Error:  # a line that exceeds the field size limit may be valid with another separator
        return None
    return Grid(head, iterate_body, partial(_load_numeric_body, lines, separator), separator)


def _load_numeric_body(lines: list[str], separator: str | None, header_index: int) -> FloatArray | None:
    body_lines = lines[header_index + 1 : None if lines[-1] else -1]
    if len(body_lines) < HEAD_ROW_COUNT or not body_lines[0].strip():
        return None
    if separator != "," and any("." in line for line in body_lines):
        # Without evidence that the point is the decimal mark, 1.234 needs the checks in `read_numbers`.
        sample = body_lines[:: len(body_lines) // HEAD_ROW_COUNT]
        if find_decimal_marks([cell for line in sample for cell in line.split(separator)]) != {"."}:
            return None
    try:
        numbers = np.loadtxt(body_lines, delimiter=separator, comments=None, ndmin=2)
    except ValueError:
        return None
    return numbers if len(numbers) == len(body_lines) else None  # blank lines would shift the row numbers


def _validate_multiline_row(row: list[str], row_number: int, separator: str, column_count: int) -> None:
    """Raise `InputError` if an unmatched quote, such as an inch or ditto mark, merged later rows into a cell."""
    later_lines = (line for cell in row for line in cell.split("\n")[1:])
    if any(line.count(separator) >= column_count - 1 and re.search(r"\d", line) for line in later_lines):
        raise InputError(f'row {row_number} opens a quote (") that encloses the rows below it. Remove it.')


def _build_aligned_grid(lines: list[str], header_pattern: re.Pattern[str]) -> Grid:
    def remove_prefix(line: str) -> str:  # as in NumPy's "# x y"
        return _HEADER_PREFIX.sub(lambda match: " " * len(match[0]), line)

    def split_line(line: str, pattern: re.Pattern[str]) -> Row:
        return [cell.strip('"') for cell in pattern.findall(line)]

    def iterate_body(header_index: int) -> Iterator[Row]:
        header_line = complete_line = remove_prefix(lines[header_index])
        column_count = len(split_line(header_line, header_pattern))
        for row_number, line in enumerate(islice(lines, header_index + 1, None), header_index + 2):
            row: Row = split_line(line, _WORD_FIELD) if '"' in line else line.split()  # type: ignore[assignment]
            if not row or row[0] == "#":
                yield []
            elif len(row) == column_count or len(row := split_line(line, _PHRASE_FIELD)) == column_count:
                complete_line = line
                yield row
            elif re.search(r"\d", line) or column_count > len(row) > 1:
                yield _split_by_position(line, [header_line, complete_line], column_count, row_number)
            else:
                yield row

    head = [split_line(remove_prefix(line), header_pattern) for line in lines[:HEAD_ROW_COUNT]]
    return Grid(head, iterate_body, partial(_load_numeric_body, lines, None))


def _split_by_position(line: str, reference_lines: list[str], column_count: int, row_number: int) -> Row:
    """Return the cells of an incomplete `line`, each of which must overlap one column of `reference_lines`."""
    columns_by_offset: defaultdict[int, set[int]] = defaultdict(set)
    for reference_line, pattern in product(reference_lines, (_WORD_FIELD, _PHRASE_FIELD)):
        if len(fields := list(pattern.finditer(reference_line.expandtabs()))) == column_count:
            for column_index, field in enumerate(fields):
                for offset in range(*field.span()):
                    columns_by_offset[offset].add(column_index)
    for pattern in (_WORD_FIELD, _PHRASE_FIELD):
        fields = list(pattern.finditer(line.expandtabs()))
        overlaps = [set().union(*(columns_by_offset[i] for i in range(*field.span()))) for field in fields]
        if all(len(indices) == 1 for indices in overlaps):
            cells = {
                indices.pop(): field[0].strip('"') for indices, field in zip(overlaps, fields, strict=True)
            }
            if len(cells) == len(fields):
                return [cells.get(column_index, "") for column_index in range(column_count)]
    raise InputError(
        f"row {row_number} has {len(line.split())} values that do not align with the {column_count} columns. "
        "Give every column a heading, write NA in an empty cell, and put quotes around text with spaces."
    )


def _read_sheets(content: bytes, requested_sheet: str | None) -> list[Grid]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if content.startswith(b"PK"):
            _validate_workbook_size(content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = workbook.sheet_names
        if requested_sheet is not None and requested_sheet not in names:
            raise InputError(f"has no sheet {requested_sheet!r}. {suggest_name(requested_sheet, names)}")
        sheets = {
            # By default #DIV/0! would be read as an empty cell, and so as a missing measurement.
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False, preserve_errors=True
            )
            for name in (names if requested_sheet is None else [requested_sheet])
        }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"is not a workbook that can be read ({error}). Save it again as xlsx or CSV, with no password."
        ) from None

    def iterate_body(rows: list[list[Any]], header_index: int) -> Iterator[Row]:
        for row in rows[header_index + 1 :]:
            yield [cell if type(cell) is float else str(cell) for cell in row]

    return [
        Grid(list(islice(iterate_body(rows, -1), HEAD_ROW_COUNT)), partial(iterate_body, rows), sheet=name)
        for name, rows in sheets.items()
    ]


def _validate_workbook_size(content: bytes) -> None:
    """Limit each sheet's bounding rectangle, which calamine allocates in full even for one distant cell."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > 4 * MAX_BYTES:
            raise InputError(f"decompresses to over {4 * MAX_BYTES // 10**6:,} MB. Save the table as CSV.")
        for name in archive.namelist():
            with archive.open(name) as member:
                match = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', member.read(4096))
            if match:
                column_count = sum((letter - 64) * 26**power for power, letter in enumerate(match[1][::-1]))
                if column_count * int(match[2]) > MAX_SHEET_CELLS:
                    raise InputError(
                        f"has a sheet that reaches cell {(match[1] + match[2]).decode()}, over the limit "
                        f"of {MAX_SHEET_CELLS:,} cells. Delete unused cells, or save the table as CSV."
                    )
