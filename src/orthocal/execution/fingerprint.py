"""A digest of the source of a Python model, independent of comments, line numbers and the Python version."""

import ast
import inspect
import io
import linecache
import tokenize
from functools import partial
from types import FunctionType
from typing import Any

from orthocal.execution.journal.file import compute_digest
from orthocal.models.function import FunctionCall


def hash_function(function: Any) -> str:
    """Hash the definition of `function` only. Verification detects changes to its dependencies."""
    if isinstance(function, FunctionCall):
        return compute_digest(function.formulas) if function.formulas else hash_function(function.function)
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return hash_function(function.func)
    if inspect.ismethod(function):
        return hash_function(function.__func__)
    if isinstance(function, FunctionType):
        return compute_digest([function.__name__, _read_definitions(function)])
    if isinstance(call_method := inspect.getattr_static(type(function), "__call__", None), FunctionType):
        return compute_digest([type(function).__name__, hash_function(call_method)])
    return compute_digest(str(getattr(function, "__name__", type(function).__name__)))


def _read_definitions(function: FunctionType) -> list[list[str]]:
    """Return the lines of each definition that starts where `function` does, or [] if it has no source.

    `inspect.getsource` is unsuitable: for a lambda it returns the enclosing statement, including the priors.
    """
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    node_type = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    try:
        return [
            _strip_comments(ast.get_source_segment(source, node) or "")
            for node in ast.walk(ast.parse(source))
            if isinstance(node, node_type) and _get_first_line(node) == code.co_firstlineno
        ]
    except SyntaxError, tokenize.TokenError:  # The file was edited after the import.
        return []


def _get_first_line(node: ast.Lambda | ast.FunctionDef) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _strip_comments(source: str) -> list[str]:
    lines = source.split("\n")
    # The parentheses make the indentation of a multiline lambda irrelevant to the tokenizer.
    for token in tokenize.generate_tokens(io.StringIO(f"(\n{source}\n)").readline):
        if token.type == tokenize.COMMENT:
            line_number, column = token.start
            lines[line_number - 2] = lines[line_number - 2][:column]
    return [line.rstrip() for line in lines if line.strip()]
