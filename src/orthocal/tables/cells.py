"""Classify cells, and parse a column of cells as numbers or labels."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from orthocal.tables.writer import unescape_text
from orthocal.utilities.arrays import FloatArray
from orthocal.utilities.inequalities import split_inequality

MAX_LABEL_LENGTH = 200

# A workbook's numeric cells are floats, so they do not depend on the decimal mark.
Cell = str | float
Row = list[Cell]

_MISSING = re.compile(r"^(?:|nan|-nan|na|n/a|n\.a\.|#n/a|null|none|-+|—)$", re.IGNORECASE | re.MULTILINE)
# The subset of `_MISSING` that software exports. "none", "-" and "Na" are plausible labels.
_MISSING_LABEL = re.compile(r"NA|N/A|n/a|NaN|nan|NaT|NULL|<NA>")
_NUMBER = re.compile(r"[-+−]?(?=[.,]?\d)[\d.,'’\xa0\u202f]+(?:[eEdD][-+]?\d+|\s?%)?")
_SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/]*[!?]|#(?:N/?[AVD]|GETTING_DATA|#+)|Err:\d{3}")
_MONTH = (
    r"(?:jan(?:uary?)?|feb(?:ruary?)?|mar(?:ch)?|märz?|apr(?:il)?|ma[iy]|ju(?:n[ei]?|l[iy]?)|aug(?:ust)?"
    r"|sep(?:t|tember)?|o[ck]t(?:ober)?|nov(?:ember)?|de[cz](?:ember)?)"
)
_DATE_OR_TIME = re.compile(
    rf"""(?:.*\D)?\d+:\d\d(?!\d).*                         # 1:30 PM, 0 days 00:01:00
      | (?:[^\W\d]+[.,]*\ )?\d+([-/.])\d+\1\d+(?:\D.*)?    # 2024-01-02, Mon 1/2/24
      | (?:19|20)\d\d(?:[-/]\d\d?|[-\ ]?[QW]\d.*|_?[01]\d_?[0-3]\d(?:[T_]\d.*)?(?<!\d{{8}})|\s?[年년].*)
      | (?:\d\d?[-/]|[QW]\d\d?[-/\ ])(?:19|20)\d\d         # 01/2024, Q1 2024
      | \d\d?[-/.\ ]+[^\W\d]{{3,}}[-/.,\ ]+\d\d(?:\d\d)?   # 01-Mar-2024, in any language
      | (?:[^\W\d]+,?\ )?\d+(?:st|nd|rd|th)?[-/.\ ]*{_MONTH}(?:[-/.,\ ]*\d+)?
      | (?:[^\W\d]+,?\ )?{_MONTH}[-/.\ ]+\d.*              # Mar-24, Friday, March 1, 2024
      | \d\d?(?:\s?[AP]M|h\d\d)                            # 3 PM, 13h30
      | P(?:\d+D)?T(?:[\d.]+[HMS])+                        # ISO 8601 duration
      | (?:\d+\s?(?:d|h|m|min|s)\s?){{2,4}}                # 1h30m""",
    re.IGNORECASE | re.VERBOSE,
)
# A number with a unit or qualifier. Parsing it as a label would discard its order.
_QUANTITY = re.compile(r"""[-+−(<>≤≥~≈$€£]*\s?(?:\d*[.,]\d.*|\d+(?:(?:[ %°)"'/×]|[eE][-+]\d).*)?)""")
# A single match is not conclusive, since 1d may belong to the labels 1a, 1b, 1c, 1d.
_INTEGER_WITH_UNIT = re.compile(
    r"[-+−]?\d+(?:[pnuµμmckMG]?(?:m|g|s|N|Pa|Hz|V|W|J|K|Ω|bar)|[mµμ][AlL]|min|hr?|d|in|ft|lbf?|[pk]si|rpm|deg|dB)"
    r"(?:[/^²³].*)?"
)
_NOT_A_UNIT = re.compile(r"\d[.,]\d|^\W?\d+(?![\d/^])|\s\d+$")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\u200b\ufeff]")

_GROUP_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
_GROUPED_NUMBER = r"^[-+]?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+(?:[{decimal}]\d*)?(?:e-2)?$"
# 1,234 and 1.234 are 1234 in one locale and 1.234 in another.
_AMBIGUOUS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_UNAMBIGUOUS_NUMBER = re.compile(
    rf"""^(?!{_AMBIGUOUS})[-+]?(?:
        (?:[\d\ ']*|[1-9]\d{{0,2}}(?:(?:\.\d{{3}})+(?=,)|(?:,\d{{3}})+(?=\.)))
        (?P<decimal>[.,])\d+(?:[eE][-+]?\d+)?
      | [1-9]\d{{0,2}}(?P<separator>[.,])\d{{3}}(?:(?P=separator)\d{{3}})+
    )$""",
    re.MULTILINE | re.VERBOSE,
)


class CellError(Exception):
    """The cell at `row_index` of the column named `column` is invalid. `problem` is the message's predicate."""

    def __init__(self, column: str, row_index: int, problem: str) -> None:
        self.column, self.row_index, self.problem = column, row_index, problem


def normalise_text(cell: Cell) -> str:
    """Return `cell` as NFC text without control characters, formula escapes or repeated whitespace."""
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    return " ".join(unicodedata.normalize("NFC", unescape_text(_INVISIBLE.sub("", cell))).split())


def is_number(cell: Cell) -> bool:
    """Return whether `cell` is a number or percentage in any locale."""
    return isinstance(cell, float) or bool(_NUMBER.fullmatch(cell.strip()))


def is_missing(cell: Cell) -> bool:
    """Return whether `cell` is empty or a missing-value marker."""
    return bool(_MISSING.fullmatch(str(cell).strip()))


def is_unit(cell: Cell) -> bool:
    """Return whether `cell` could belong to a row of units."""
    text = str(cell).strip()
    return not (_NOT_A_UNIT.search(text) or _SPREADSHEET_ERROR.fullmatch(text) or _is_date_or_time(text))


def _is_date_or_time(text: str) -> bool:
    return len(text) <= MAX_LABEL_LENGTH and bool(_DATE_OR_TIME.fullmatch(text))


def is_label_column(cells: Sequence[Cell]) -> bool:
    """Return whether `cells` contain text and no number, quantity, date or time."""
    if is_number(cells[0]):
        return False
    texts = [normalise_text(cell) for cell in set(cells) if not is_missing(cell)]
    return not all(map(_INTEGER_WITH_UNIT.fullmatch, texts)) and not any(
        is_number(text) or _QUANTITY.fullmatch(text) or _is_date_or_time(text) for text in texts
    )


def parse_labels(name: str, cells: Sequence[Cell], is_declared_text: bool) -> FloatArray:
    """Return `cells` as an array of normalised labels, or raise `CellError`.

    Args:
        name: the column name, for errors.
        cells: the column's cells.
        is_declared_text: whether the user listed the column under `text`, which makes "NA" a label.
    """
    labels = {cell: normalise_text(cell) for cell in dict.fromkeys(cells)}
    spellings: dict[str, str] = {}
    for cell, label in labels.items():
        spelling = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if not label:
            problem = "is empty. Fill it in, or delete the row."
        elif len(label) > MAX_LABEL_LENGTH:
            problem = f"has over {MAX_LABEL_LENGTH} characters. Use a shorter label."
        elif _SPREADSHEET_ERROR.fullmatch(label):
            problem = _describe_invalid_cell(label)
        elif _MISSING_LABEL.fullmatch(label) and not is_declared_text:
            problem = (
                f"has the missing-value marker {label!r}. Fill it in, delete the row, or list the column "
                "under `text` if it is a label."
            )
        elif spelling != label:
            problem = f"has {label!r} where an earlier row has {spelling!r}. Make them identical or distinct."
        else:
            continue
        raise CellError(name, cells.index(cell), problem)
    return np.array([labels[cell] for cell in cells])


def read_numbers(
    columns: Mapping[str, Sequence[Cell]],
    decimal: str | None,
    separator: str | None = None,
    file_cells: Iterable[Sequence[Cell]] = (),
    by_program: bool = False,
) -> dict[str, FloatArray]:
    """Return `columns` as floats with NaN for missing values, or raise `CellError`.

    Args:
        columns: the cells of each column, by name.
        decimal: the decimal mark, or None to infer one mark for all columns.
        separator: the file's field separator, if it has one.
        file_cells: batches of all the file's data cells, consumed only if `columns` leave the mark ambiguous.
        by_program: whether a program wrote the numbers, so that 1.234 has a decimal point by default.
    """
    texts = {name: _join_cells(cells) for name, cells in columns.items()}
    # The first unambiguous number is normally in the first row, so this does not scan a clean file.
    is_point = (decimal or _find_decimal_mark(texts.values())) == "."
    if (is_point or not any("." in text for text in texts.values())) and not any(
        "," in text or "_" in text for text in texts.values()
    ):
        try:
            return {
                name: np.fromiter(map(float, cells), float, len(cells)) for name, cells in columns.items()
            }
        except ValueError:
            pass  # missing values and typographic characters need the slower parser
    texts = {name: _normalise_numbers(text) for name, text in texts.items()}
    decimal = decimal or _infer_decimal_mark(texts, separator, file_cells, by_program)
    return {name: _parse_column(name, columns[name], texts[name], decimal) for name in columns}


def find_decimal_marks(cells: Sequence[Cell]) -> set[str]:
    """Return the decimal marks that the unambiguous numbers in `cells` imply."""
    matches = _UNAMBIGUOUS_NUMBER.findall(_normalise_numbers(_join_cells(cells)))
    return {decimal or _GROUP_SEPARATORS[separator] for decimal, separator in matches}


def _find_decimal_mark(texts: Iterable[str]) -> str | None:
    for text in texts:
        if ("." in text or "," in text) and (match := _UNAMBIGUOUS_NUMBER.search(text)):
            return match["decimal"] or _GROUP_SEPARATORS[match["separator"]]
    return None


def _join_cells(cells: Sequence[Cell]) -> str:
    """Return one line per cell, so that each regular expression is one pass in C. Floats become "0"."""
    return "\n".join([cell.strip().replace("\n", " ") if isinstance(cell, str) else "0" for cell in cells])


def _normalise_numbers(text: str) -> str:
    if not text.isascii():
        # Only spaces and full-width forms: NFKC on everything would turn 10² into 102.
        text = re.sub(
            "[\xa0\u2009\u202f\uff01-\uff5e]", lambda match: unicodedata.normalize("NFKC", match[0]), text
        )
        text = text.replace("−", "-").replace("–", "-").replace("’", "'")
    if "D" in text or "d" in text:
        text = re.sub(r"(?<=[\d.])[dD](?=[-+]\d)", "e", text)  # Fortran's exponent
    return _MISSING.sub("nan", text)


def _infer_decimal_mark(
    texts: Mapping[str, str], separator: str | None, file_cells: Iterable[Sequence[Cell]], by_program: bool
) -> str:
    """Return the file's decimal mark. Raise `CellError` if it does not determine a number such as 1.234."""
    decimal = _find_decimal_mark(text.replace(" %", "").replace("%", "") for text in texts.values())
    if decimal is None and any("." in text or "," in text for text in texts.values()):
        # Other columns may hold dates or version numbers, so they decide only if they all agree.
        marks = {mark for cells in file_cells for mark in find_decimal_marks(cells)}
        decimal = marks.pop() if len(marks) == 1 else None
    for name, text in texts.items():
        for mark in ".,":
            if mark not in text or mark == (decimal or ("." if by_program else None)):
                continue
            match = re.search(rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}(?= ?%?$)", text, re.MULTILINE)
            if match and not _is_mark_determined(mark, decimal, separator, text, texts.values()):
                values = f"{match[0].replace(mark, '')} or {match[0].replace(',', '.')}"
                problem = (
                    f"has {match[0]!r}, which could be {values}. Set `decimal` (--decimal) to '.' or ','."
                )
                raise CellError(name, text.count("\n", 0, match.start()), problem)
    return decimal or "."


def _is_mark_determined(
    mark: str, decimal: str | None, separator: str | None, text: str, texts: Iterable[str]
) -> bool:
    """Return whether the role of `mark` in the column `text` is known, when it is not the inferred `decimal`."""
    if decimal is None:
        # A point is the default, except where semicolons or a sequence like 998, 999, 1.000 suggest grouping.
        has_ungrouped_integers = re.search(r"^[-+]?\d{3}$", text, re.MULTILINE)
        return mark == "." and (separator == "," or not (separator == ";" or has_ungrouped_integers))
    # A file assembled from two locales has both marks, so grouping needs a second piece of evidence.
    is_locale_consistent = (separator, decimal) in ((",", "."), (";", ","))
    return is_locale_consistent or any(re.search(r"[.,]\d{3}[.,]\d", other) for other in texts)


def _parse_column(name: str, cells: Sequence[Cell], text: str, decimal: str) -> FloatArray:
    group_separator = _GROUP_SEPARATORS[decimal]
    if "%" in text:
        text = _convert_percentages(name, cells, text)
    if any(character in text for character in (group_separator, " ", "'")):
        separators = group_separator + " '"
        pattern = _GROUPED_NUMBER.format(separators=separators, decimal=decimal)
        deletions = str.maketrans("", "", separators)
        text = re.sub(pattern, lambda match: match[0].translate(deletions), text, flags=re.MULTILINE)
    # `float` would accept a remaining point or underscore.
    lines = text.replace(group_separator, "?").replace("_", "?").replace(decimal, ".").split("\n")
    numbers = np.empty(len(cells))
    for row_index, (cell, line) in enumerate(zip(cells, lines, strict=True)):
        try:
            numbers[row_index] = cell if isinstance(cell, float) else float(line)
        except ValueError:
            raise CellError(name, row_index, _describe_invalid_cell(cell, decimal)) from None
    return numbers


def _convert_percentages(name: str, cells: Sequence[Cell], text: str) -> str:
    """Replace each percent sign by an exponent, so that 10% is 0.1, the value that a workbook stores."""
    text, percentage_count = re.subn(r"(?<=\d) ?%$", "e-2", text, flags=re.MULTILINE)
    for row_index, cell in enumerate(cells if percentage_count else ()):
        if is_number(cell) and "%" not in str(cell) and str(cell).strip(" 0.,"):
            problem = f"has {cell!r} among percentages. Write % in every cell of the column, or in none."
            raise CellError(name, row_index, problem)
    return text


def _describe_invalid_cell(cell: Cell, decimal: str = ".") -> str:
    text = normalise_text(cell)[:60]
    if _SPREADSHEET_ERROR.fullmatch(text):
        return f"has {text!r}, which is a spreadsheet error. Correct its formula, or delete the row."
    if _is_date_or_time(text):
        return (
            f"has {text!r}, which is a date, time or duration. Convert the column to a number, such as "
            "elapsed seconds or days, or list it under `text` if its values are unordered labels."
        )
    if (parts := split_inequality(text))[0] and is_number(parts[1]):
        return (
            f"has {text!r}, but only a measured output can be beyond a detection limit. Write a plain number, "
            "delete the row, or list a column of labels under `text`."
        )
    if is_number(cell):
        return f"has {text!r}, but the decimal mark of this file is {decimal!r}. Use one mark throughout."
    return (
        f"has {text!r}, which is not a number. Write a plain number, with no unit; "
        "leave a missing measurement empty; list a column of labels under `text`."
    )
