"""Serialise one table in the file formats and layouts that the reader supports."""

import csv
import io

import openpyxl


def _format_csv(rows, separator=",", end="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, **options).writerows(rows)
    return text.getvalue()


def _build_workbook(rows, *, notes_first=False):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the rig"])
    sheet = workbook.create_sheet("drops", index=1 if notes_first else 0)
    for row in rows:
        sheet.append(row)
    content = io.BytesIO()
    workbook.save(content)
    return content.getvalue()


def build_table_variants(header, rows):
    """Return file contents by file name, for `header` and `rows` of floats and strings."""
    table = [header, *rows]
    decimal_comma_rows = [
        header,
        *([str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row] for row in rows),
    ]
    units = [header, ["[m/s²]" if isinstance(cell, float) else "" for cell in rows[0]], *rows]
    rows_with_title = [['Fallhöhe, 2" Ball – März'], ["Operator", "rig 2"], [], *units]
    rows_with_blanks = [header, [], *rows[:3], [""] * len(header), ["  "], *rows[3:], [], []]
    uppercase_rows = [[f" {name.upper()} " for name in header], *rows]
    texts = {
        "semicolons.csv": _format_csv(table, ";"),
        "tabs.tsv": _format_csv(table, "\t"),
        "bars.txt": _format_csv([header, ["---"] * len(header), *rows], "|"),
        "right-aligned.txt": "".join("".join(f"{cell:>22}" for cell in row) + "\n" for row in table),
        "left-aligned.dat": "".join("".join(f"{cell:<22}" for cell in row).rstrip() + "\n" for row in table),
        "numpy.txt": "# " + _format_csv(table, " "),
        "decimal-commas.csv": _format_csv(decimal_comma_rows, ";", "\r\n"),
        "quoted-decimal-commas.csv": _format_csv(decimal_comma_rows),
        "quoted.csv": _format_csv(table, end="\r", quoting=csv.QUOTE_ALL),
        "title-and-units.csv": _format_csv(rows_with_title),
        "blank-rows.csv": _format_csv(rows_with_blanks),
        "uppercase-header.csv": _format_csv(uppercase_rows),
        "reversed-with-notes.csv": _format_csv([[*row[::-1], "note", ""] for row in table]),
    }
    return {name: text.encode() for name, text in texts.items()} | {
        "bom.csv": _format_csv(table).encode("utf-8-sig"),
        "utf-16.txt": _format_csv(table, "\t", "\r\n").encode("utf-16"),
        "windows.csv": _format_csv([*rows_with_title[:3], *decimal_comma_rows], ";", "\r\n").encode("cp1252"),
        "plain.xlsx": _build_workbook(table),
        "offset-with-title.XLSX": _build_workbook(
            [[None, *row] for row in rows_with_title], notes_first=True
        ),
        "numbers-as-text.xlsx": _build_workbook(decimal_comma_rows),
    }
