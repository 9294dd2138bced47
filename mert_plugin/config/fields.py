"""Typed options: how their values are declared, parsed and checked."""

import ast
import bisect
import dataclasses
import math
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from mert_plugin.core.errors import UserError

# A section of a config as a dataclass, with each value checked.

Self = TypeVar("Self", bound="Options")


def option(default: Any, help: str = "", *, in_repr: bool = True, **limits: Any) -> Any:
    """Declare an option with its help text and, optionally, `least`, `most` or `choices`."""
    return dataclasses.field(default=default, repr=in_repr, metadata={"help": help, "limits": limits})


def checked(name: str, value: Any, kind: type, least: Any = None, most: Any = None, choices: Any = None) -> Any:
    """Return `value` as a `kind`, or raise a `UserError` if it has another type or is outside the limits."""
    if (kind is float and type(value) is int) or (kind is int and type(value) is float and value.is_integer()):
        value = kind(value)
    if kind is str and type(value) in (int, float):
        value = str(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[kind]
        raise UserError(f"{name}={value} must be {wanted}.")
    if choices and value not in choices:
        raise UserError(f"{name}={value} must be one of {', '.join(choices)}.")
    if least is not None and value < least:
        raise UserError(f"{name}={value} must be at least {least}.")
    if most is not None and value > most:
        raise UserError(f"{name}={value} must be at most {most}.")
    return value


@dataclass
class Options:
    SECTION: ClassVar[str]

    @classmethod
    def of(cls: type[Self], section: Mapping[str, Any], prefix: str | None = None) -> Self:
        """Build checked options from a config section. Keys that are not fields are left to `support`."""
        values = {}
        for field in dataclasses.fields(cls):
            value = section.get(field.name, field.default)
            kind, *or_none = typing.get_args(field.type) or (field.type,)
            if kind in (int, float, bool, str) and not (or_none and value is None):
                value = checked(
                    f"{prefix or cls.SECTION}.{field.name}", value, kind, **field.metadata.get("limits", {})
                )
            values[field.name] = value
        options = cls(**values)
        options.check()
        return options

    def check(self) -> None:
        """Reject invalid values that the types and limits of single fields do not catch."""


# Lists written as strings, such as "[(512,10,5)] + [(512,3,2)] * 4". They are parsed, never evaluated.

MAX_CHARACTERS = 10_000
MAX_ITEMS = 1_000


def parse_list(option: str, value: Any) -> list[Any]:
    """`value` as nested lists. A string may hold literals, bare names, `+` of lists and `*` of a list and a count."""
    try:
        if isinstance(value, str):
            if len(value) > MAX_CHARACTERS:
                raise ValueError(f"longer than {MAX_CHARACTERS} characters")
            value = _value_of(ast.parse(value.strip(), mode="eval").body)
        parsed = _as_lists(value)
        if not isinstance(parsed, list):
            raise ValueError("not a list")
        return parsed
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        fix = f"Write a list, even for one item: '{option}=[a]' or '{option}=[a,b]'."
        raise UserError(f"{option}={str(value)[:80]!r} cannot be read ({reason}). {fix}") from None


def parse_numbers(option: str, value: Any, count: int | None = None) -> list[Any]:
    numbers = parse_list(option, value)
    if not all(type(number) in (int, float) for number in numbers) or count not in (None, len(numbers)):
        raise UserError(f"{option}={value} must be a list of {f'{count} ' if count else ''}numbers.")
    return numbers


def _as_lists(value: Any) -> Any:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
        return [_as_lists(item) for item in value]
    return value


def _size(value: Any) -> int:
    return 1 + sum(map(_size, value)) if isinstance(value, list) else 1


def _value_of(node: ast.expr) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_value_of(item) for item in node.elts]
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.BinOp):
        left, right = _value_of(node.left), _value_of(node.right)
        if isinstance(node.op, ast.Add) and isinstance(left, list) and isinstance(right, list):
            return left + right
        items, count = (left, right) if isinstance(left, list) else (right, left)
        if isinstance(node.op, ast.Mult) and isinstance(items, list) and type(count) is int:
            if _size(items) * abs(count) > MAX_ITEMS:
                raise ValueError(f"more than {MAX_ITEMS} items")
            return items * count
    elif isinstance(node, ast.Constant | ast.UnaryOp):
        return ast.literal_eval(node)
    raise ValueError("only literals, + and * are allowed")


@dataclass(frozen=True)
class Steps:
    """An option whose value changes in steps during a run."""

    values: tuple[Any, ...]
    changes: tuple[int, ...] = ()  # where each value after the first begins

    @classmethod
    def of(cls, option: str, values: Sequence[Any], changes: Sequence[Any]) -> "Steps":
        """Build a checked schedule. `option` is the name of the option that lists the `changes`."""
        places = [checked(option, each, int, least=1) for each in changes]
        if places != sorted(set(places)):
            raise UserError(f"{option}={places} must be strictly increasing.")
        return cls(tuple(values), tuple(places))

    def at(self, place: int) -> Any:
        return self.values[bisect.bisect_right(self.changes, place)]
