"""A model written as text, such as ``sqrt(2*height/g)``.

The text is parsed to a syntax tree, and each allowed kind of node becomes a NumPy closure. Nothing is
evaluated as Python, so a formula from an untrusted study file or saved fit can only do arithmetic.
"""

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from orthocal.errors import InputError, suggest_name
from orthocal.utilities.arrays import FloatArray

MAX_LENGTH = 10_000
MAX_DEPTH = 200

Evaluator = Callable[[Mapping[str, Any]], Any]


def _wrap_special_function(name: str) -> Callable[[Any], Any]:
    def evaluate_function(argument: Any) -> Any:
        import scipy.special  # deferred: the import takes 0.3 s, and most formulas do not need it

        return getattr(scipy.special, name)(argument)

    return evaluate_function


CONSTANTS = {"pi": np.pi, "π": np.pi, "e": np.e}

_NUMPY_FUNCTION_NAMES = "exp expm1 log log2 log10 log1p sqrt cbrt abs sign floor ceil radians degrees"
_TRIGONOMETRIC_NAMES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")

# Name -> (function, arity). An arity of None means two or more.
FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    **{name: (getattr(np, name), 1) for name in (*_NUMPY_FUNCTION_NAMES.split(), *_TRIGONOMETRIC_NAMES)},
    **{
        prefix + name: (getattr(np, "arc" + name), 1)
        for name in _TRIGONOMETRIC_NAMES
        for prefix in ("a", "arc")
    },
    **{name: (_wrap_special_function(name), 1) for name in ("erf", "erfc", "gamma", "gammaln", "expit")},
    **dict.fromkeys(("min", "minimum"), (lambda *arguments: reduce(np.minimum, arguments), None)),
    **dict.fromkeys(("max", "maximum"), (lambda *arguments: reduce(np.maximum, arguments), None)),
    **dict.fromkeys(("atan2", "arctan2"), (np.arctan2, 2)),
    **dict.fromkeys(("pow", "power"), (np.power, 2)),
    "ln": (np.log, 1),
    "hypot": (np.hypot, 2),
    "mod": (np.mod, 2),
    "clip": (np.clip, 3),
    "where": (np.where, 3),
}

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    # Truth is 1.0 or 0.0: NumPy's booleans would make (x > 1) + (x > 2) at most 1.
    ast.Not: lambda a: 1.0 * (a == 0),
    ast.And: lambda *arguments: 1.0 * reduce(np.logical_and, arguments),
    ast.Or: lambda *arguments: 1.0 * reduce(np.logical_or, arguments),
    ast.Lt: lambda a, b: 1.0 * (a < b),
    ast.LtE: lambda a, b: 1.0 * (a <= b),
    ast.Gt: lambda a, b: 1.0 * (a > b),
    ast.GtE: lambda a, b: 1.0 * (a >= b),
    ast.Eq: lambda a, b: 1.0 * (a == b),
    ast.NotEq: lambda a, b: 1.0 * (a != b),
}

_TOKEN = re.compile(
    r"""`(?P<quoted>[^`]+)`
      | (?P<label>"[^"]*"|'[^']*')
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?:(?:np|numpy|math)\.)?(?P<word>[^\W\d²³][^\W²³]*)
      | (?P<symbol>\*\*|[<>=!]=|&&|\|\||\S)""",
    re.VERBOSE,
)
_KEYWORDS = ("and", "or", "not", "if", "else")
_SYMBOLS = {
    **{symbol: symbol for symbol in "+ - * / % ** ( ) , < > <= >= == !=".split(" ")},  # noqa: SIM905
    # Replaced before parsing, since Python gives ^, & and | the precedence of bitwise operators.
    **{"^": "**", "&": "and", "&&": "and", "|": "or", "||": "or"},
    **{"−": "-", "×": "*", "·": "*", "²": "** 2", "³": "** 3", "≤": "<=", "≥": ">="},
}
_SYMBOL_HINTS = {
    "=": "Give only the right-hand side of the equation, and compare with ==.",
    "[": "Group with round brackets, and write an unusual column name in backticks: `height [m]`.",
}


class Formula:
    """A model that is a formula in named inputs and parameters.

    Args:
        text: the expression.
        inputs: the input names that `text` may use.
        parameters: the parameter names that `text` may use.

    Attributes:
        names: the inputs and parameters that `text` uses.
        labels: the (text-valued input, string literal) pairs that `text` compares.
    """

    def __init__(self, text: str, inputs: Sequence[str], parameters: Sequence[str]) -> None:
        self.text = text
        self.inputs = tuple(inputs)
        self.parameters = tuple(parameters)
        known_names = (*self.inputs, *self.parameters)
        compiler = _Compiler(text, known_names)
        for name in compiler.names:
            if name not in known_names:
                raise InputError(
                    f"The formula uses {name!r}, which is neither an input nor a parameter. "
                    + suggest_name(name, known_names)
                )
        self.names = frozenset(compiler.names)
        self.labels = frozenset(compiler.labels)
        self._evaluate = compiler.evaluator

    def __call__(self, values: Mapping[str, FloatArray | float]) -> FloatArray:
        """Evaluate at `values`, by variable name. The result has their broadcast shape, and NaN if undefined."""
        arrays = {name: np.asarray(value) for name, value in values.items()}
        with np.errstate(all="ignore"):
            result = np.asarray(self._evaluate(arrays), dtype=float)
        shape = np.broadcast_shapes(*{array.shape for array in arrays.values()})
        if result.shape != shape or any(result is array for array in arrays.values()):
            return np.broadcast_to(result, shape).copy()
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.text, self.inputs, self.parameters)

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"


def list_formula_names(text: str, known_names: Collection[str] = ()) -> list[str]:
    """Return the variable names in `text`, in order. `pi` and `e` are variables only if they are in `known_names`."""
    return list(_Compiler(text, known_names).names)


class _Compiler:
    """Compile a formula's text to the closure `evaluator`, and collect its `names` and `labels`."""

    def __init__(self, text: str, known_names: Collection[str]) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(
                f"The formula has {len(text):,} characters and the limit is {MAX_LENGTH:,}. "
                "Write the model as a Python function."
            )
        self.display_text = repr(text if len(text) <= 200 else text[:200] + "…")
        self.known_names = known_names
        self.operand_tokens: dict[str, re.Match[str]] = {}
        self.names: dict[str, None] = {}
        self.labels: set[tuple[str, str]] = set()
        self.evaluator = self._compile_node(self._parse_text(text), depth=0)

    def _build_error(self, problem: str) -> InputError:
        return InputError(f"The formula {self.display_text} {problem}".rstrip())

    def _build_depth_error(self) -> InputError:
        return self._build_error(f"nests over {MAX_DEPTH} operations. Write the model as a Python function.")

    def _parse_text(self, text: str) -> ast.expr:
        source = " ".join(self._translate_token(token) for token in _TOKEN.finditer(text))
        if source.count("(") != source.count(")"):
            raise self._build_error(f"opens {source.count('(')} brackets and closes {source.count(')')}.")
        try:
            return ast.parse(source, mode="eval").body
        except RecursionError, MemoryError:  # how Python's parser reports deep nesting
            raise self._build_depth_error() from None
        except SyntaxError as error:
            if "nested" in error.msg:
                raise self._build_depth_error() from None
            raise self._build_error(
                "is incomplete or lacks an operator. Write products with *, as in 2*x, decimals with a "
                "point, and a column name that has spaces in backticks: `fall time`."
            ) from None

    def _translate_token(self, token: re.Match[str]) -> str:
        """Return `token` as Python source. Operands become placeholders, so that even `lambda` can be a name."""
        if token["symbol"]:
            if token[0] not in _SYMBOLS:
                hint = _SYMBOL_HINTS.get(token[0], "Write an unusual column name in backticks: `height (m)`.")
                raise self._build_error(f"has {token[0]!r} at character {token.start() + 1}. {hint}")
            return _SYMBOLS[token[0]]
        if token[0] in _KEYWORDS and token[0] not in self.known_names:
            return token[0]
        placeholder = f"_{len(self.operand_tokens)}"
        self.operand_tokens[placeholder] = token
        return placeholder

    def _compile_node(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise self._build_depth_error()
        match node:
            case ast.Name(id=placeholder):
                return self._compile_operand(self.operand_tokens[placeholder])
            case ast.Constant(value=int(exponent)):  # from ² or ³; other numbers are placeholders
                return lambda _: float(exponent)
            case ast.BinOp(left, op, right):
                return self._compile_call(_OPERATORS[type(op)], [left, right], depth)
            case ast.UnaryOp(op, operand):
                return self._compile_call(_OPERATORS[type(op)], [operand], depth)
            case ast.BoolOp(op, operands):
                return self._compile_call(_OPERATORS[type(op)], operands, depth)
            case ast.IfExp(test, body, orelse):
                if_true, condition, if_false = (
                    self._compile_node(part, depth + 1) for part in (body, test, orelse)
                )
                return lambda values: np.where(condition(values), if_true(values), if_false(values))
            case ast.Compare(left, [op], [right]):
                return self._compile_comparison(left, op, right, depth)
            case ast.Compare(left, ops, comparators):
                return self._compile_call(partial(_compare_chain, ops), [left, *comparators], depth)
            case ast.Call(ast.Name(id=placeholder), arguments, []):
                return self._compile_call(
                    self._resolve_function(self.operand_tokens[placeholder], len(arguments)), arguments, depth
                )
        raise self._build_error("is not plain arithmetic. Write products with *, and decimals with a point.")

    def _compile_call(
        self, function: Callable[..., Any], operands: Sequence[ast.expr], depth: int
    ) -> Evaluator:
        arguments = [self._compile_node(operand, depth + 1) for operand in operands]
        if len(arguments) == 2:  # the most common case avoids building a list
            left, right = arguments
            return lambda values: function(left(values), right(values))
        return lambda values: function(*[argument(values) for argument in arguments])

    def _compile_operand(self, token: re.Match[str]) -> Evaluator:
        if token["label"]:
            raise self._build_error(f"has the text {token[0]}, which can only follow an input and == or !=.")
        if token["number"] or (token["word"] in CONSTANTS and token[0] not in self.known_names):
            # A NumPy float overflows to infinity, where Python's integers would compute 9^9^9 for hours.
            number = np.float64(token["number"] or CONSTANTS[token["word"]])
            return lambda _: number
        name = token["quoted"] or token["word"]
        self.names[name] = None
        return lambda values: _require_numeric(values[name], name)

    def _resolve_function(self, token: re.Match[str], argument_count: int) -> Callable[..., Any]:
        name = token["word"] or token[0]
        if name not in FUNCTIONS:
            product_hint = f"For a product, write {name}*(…)."
            hint = (
                product_hint
                if name in self.known_names or token["number"]
                else suggest_name(name.lower(), FUNCTIONS)
            )
            raise self._build_error(f"calls {name!r}, which is not a supported function. {hint}")
        function, arity = FUNCTIONS[name]
        if argument_count < 2 if arity is None else argument_count != arity:
            raise self._build_error(
                f"gives {name} {argument_count} argument(s), and it takes {arity or 'two or more'}."
            )
        return function

    def _compile_comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr, depth: int) -> Evaluator:
        if isinstance(left, ast.Name) and isinstance(right, ast.Name) and isinstance(op, ast.Eq | ast.NotEq):
            variable, literal = sorted(
                (self.operand_tokens[left.id], self.operand_tokens[right.id]),
                key=lambda token: bool(token["label"]),
            )
            name = variable["quoted"] or variable["word"]
            if name and literal["label"]:
                label, is_equality = literal[0][1:-1], isinstance(op, ast.Eq)
                self.names[name] = None
                self.labels.add((name, label))
                return lambda values: 1.0 * ((_require_text(values[name], name) == label) == is_equality)
        return self._compile_call(_OPERATORS[type(op)], [left, right], depth)


def _compare_chain(ops: Sequence[ast.cmpop], *operands: Any) -> Any:
    """Evaluate `a < b < c` from evaluated operands. Evaluating `b` twice would be exponential in the nesting."""
    results = (_OPERATORS[type(op)](*operands[index : index + 2]) for index, op in enumerate(ops))
    return reduce(operator.mul, results)


def _require_numeric(column: FloatArray, name: str) -> FloatArray:
    try:
        return column.astype(float, copy=False)
    except TypeError, ValueError:
        raise InputError(
            f"The formula does arithmetic on {name!r}, which holds text. Compare it with a value instead, "
            f"as in where({name} == 'steel', a, b)."
        ) from None


def _require_text(column: FloatArray, name: str) -> FloatArray:
    if column.dtype.kind not in "OUT":
        raise InputError(f"The formula compares {name!r} with text, but it holds numbers. Drop the quotes.")
    return column
