"""Read delimited text files and workbooks, and write CSV files that are safe to open in a spreadsheet."""

from orthocal.tables.body import Layout
from orthocal.tables.header import MissingColumnError
from orthocal.tables.reader import Table, read_table
from orthocal.tables.writer import format_table, write_table

__all__ = ["Layout", "MissingColumnError", "Table", "format_table", "read_table", "write_table"]
