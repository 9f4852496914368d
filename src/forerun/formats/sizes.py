"""Sizes and conditions as sympy writes them, worked out by walking their syntax: nothing is run."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

from forerun.errors import InputError

Size = int | str
"""A number, or an expression that `evaluate` reads."""

_LONGEST = 20_000
_LARGEST = 2**256


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > 256:
        raise OverflowError
    return Fraction(base) ** exponent


_BY_NAMES: dict[str, Callable[..., Any]] = {
    "Integer Identity UAdd ToFloat": lambda value: value,
    "Float": Fraction,
    "Add": lambda *terms: sum(terms),
    "Mul Mult": lambda *factors: math.prod(factors),
    "Sub": operator.sub,
    "USub": operator.neg,
    "Abs": abs,
    "Pow PowByNatural FloatPow": _power,
    "Div Rational IntTrueDiv FloatTrueDiv": lambda left, right: Fraction(left) / Fraction(right),
    "FloorDiv CleanDiv": operator.floordiv,
    "CeilDiv": lambda left, right: -(-left // right),
    "Mod PythonMod": operator.mod,
    "floor FloorToInt": math.floor,
    "ceiling CeilToInt": math.ceil,
    "TruncToInt TruncToFloat": math.trunc,
    "RoundToInt": round,
    "OpaqueUnaryFn_sqrt sqrt": math.sqrt,
    "Max": max,
    "Min": min,
    "Eq Equality": operator.eq,
    "Ne NotEq Unequality": operator.ne,
    "Lt StrictLessThan": operator.lt,
    "LtE LessThan": operator.le,
    "Gt StrictGreaterThan": operator.gt,
    "GtE GreaterThan": operator.ge,
    "And BitAnd": lambda *conditions: all(conditions),
    "Or BitOr": lambda *conditions: any(conditions),
    "Not Invert": operator.not_,
}
_FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}

# A number, the name of a symbol, or a function with its arguments.
_Term = int | Fraction | str | tuple[Callable[..., Any], tuple["_Term", ...]]


def _term(tree: ast.expr, symbols: list[str]) -> _Term:
    match tree:
        case ast.Constant(int(number)):
            return number
        case ast.Name("true" | "false" as truth):
            return truth == "true"
        case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            symbols.append(name)
            return name
        case ast.Constant(float() as digits) | ast.Call(ast.Name("Float"), [ast.Constant(str() as digits)]):
            return Fraction(float(digits))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name], tuple(_term(argument, symbols) for argument in arguments)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return _FUNCTIONS[type(sign).__name__], (_term(left, symbols), _term(right, symbols))
        case ast.UnaryOp(prefix, operand):
            return _FUNCTIONS[type(prefix).__name__], (_term(operand, symbols),)
    raise ValueError


@lru_cache(maxsize=8192)
def _parse(text: str) -> tuple[_Term, tuple[str, ...]]:
    try:
        if len(text) > _LONGEST:
            raise ValueError
        symbols: list[str] = []
        return _term(ast.parse(text, mode="eval").body, symbols), tuple(dict.fromkeys(symbols))
    except (SyntaxError, ValueError, KeyError, OverflowError, RecursionError, MemoryError):
        raise InputError(f"the size {text[:80]!r} is not an expression that forerun can evaluate") from None


def _value(term: _Term, values: Mapping[str, int]) -> Any:
    if not isinstance(term, tuple):
        return values[term] if isinstance(term, str) else term
    result = term[0](*(_value(argument, values) for argument in term[1]))
    if not isinstance(result, float) and max(abs(result.numerator), result.denominator) > _LARGEST:
        raise OverflowError
    return result


def symbols_in(size: Size) -> tuple[str, ...]:
    return _parse(size)[1] if isinstance(size, str) else ()


def evaluate(size: Size, values: Mapping[str, int]) -> int | None:
    """None if a symbol has no value. A condition is 1 or 0."""
    if not isinstance(size, str):
        return size
    try:
        return int(_value(_parse(size)[0], values))
    except KeyError:
        return None
    except InputError:
        raise
    except (ArithmeticError, AttributeError, TypeError, ValueError, RecursionError):
        raise InputError(f"the size {size[:80]!r} has no value at these dimensions") from None
