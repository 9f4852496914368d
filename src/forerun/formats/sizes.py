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


def _divide(left: Any, right: Any) -> Fraction:
    return Fraction(left) / Fraction(right)


_BY_NAMES: dict[str, Callable[..., Any]] = {
    "Integer Identity UAdd ToFloat": lambda value: value,
    "Float": Fraction,
    "Add": lambda *terms: sum(terms),
    "Mul Mult": lambda *factors: math.prod(factors),
    "Sub": operator.sub,
    "USub": operator.neg,
    "Abs": abs,
    "Pow PowByNatural FloatPow": _power,
    "Div Rational IntTrueDiv FloatTrueDiv": _divide,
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


def _term(tree: ast.expr) -> _Term:
    match tree:
        case ast.Constant(int(number)):
            return number
        case ast.Constant(float(number)):
            return Fraction(number)
        case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return {"true": 1, "false": 0}.get(name, name)
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return Fraction(float(digits))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name], tuple(map(_term, arguments))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return _FUNCTIONS[type(sign).__name__], (_term(left), _term(right))
        case ast.UnaryOp(prefix, operand):
            return _FUNCTIONS[type(prefix).__name__], (_term(operand),)
    raise ValueError


def _symbols(term: _Term) -> list[str]:
    if isinstance(term, tuple):
        return [symbol for argument in term[1] for symbol in _symbols(argument)]
    return [term] if isinstance(term, str) else []


@lru_cache(maxsize=8192)
def _parse(text: str) -> tuple[_Term, tuple[str, ...]]:
    try:
        if len(text) > _LONGEST:
            raise ValueError
        term = _term(ast.parse(text, mode="eval").body)
        return term, tuple(dict.fromkeys(_symbols(term)))
    except (SyntaxError, ValueError, KeyError, OverflowError, RecursionError, MemoryError):
        raise InputError(f"the size {text[:80]!r} is not arithmetic that forerun reads") from None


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
