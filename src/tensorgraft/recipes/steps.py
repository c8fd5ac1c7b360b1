"""The steps that a recipe may hold, their keys, and what each key takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorgraft import arithmetic
from tensorgraft.dtypes import DType
from tensorgraft.errors import InputError
from tensorgraft.pattern import Pattern, Rule, Template


class Kind(NamedTuple):
    """`read` returns a value as the operation takes it, or raises TypeError or one of ours."""

    wanted: str
    read: Callable[[Any], Any]


def _of(*types: type, check: Callable[[str], object] = str) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if type(value) not in types:
            raise TypeError
        if isinstance(value, str):
            check(value)
        elif isinstance(value, int) and value.bit_length() > 64:
            raise InputError("the number does not fit in 64 bits")
        return value

    return read


def _list_of(item: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: [item(each) for each in _of(list)(value)]


def _one_or_more(item: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: _list_of(item)(value) if isinstance(value, list) else item(value)


def _table_of(
    item: Callable[[Any], Any], key: Callable[[str], object] = str
) -> Callable[[Any], Any]:
    def read(value: Any) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for name, each in _flattened(_of(dict)(value)):
            if name in table:
                raise InputError(f"{name!r} is there twice")
            key(name)
            table[name] = item(each)
        return table

    return read


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a name with dots and no quotes as tables within tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


_text, _pattern, _template = _of(str), _of(str, check=Pattern), _of(str, check=Template)
_size = _of(int, str, check=arithmetic.names_in)


def _rules(value: Any) -> Any:
    table, texts = _table_of(_template, Pattern), _one_or_more(_of(str, check=Rule.parse))
    return (table if isinstance(value, dict) else texts)(value)


def _indices(value: Any) -> Any:
    return value if isinstance(value, str) else _list_of(_size)(value)


def _dtype(value: Any) -> DType:
    return DType.parse(_text(value))


TEXT = Kind("a string", _text)
FLAG = Kind("true or false", _of(bool))
WHOLE = Kind("a whole number", _of(int))
NUMBER = Kind("a number", _of(int, float))
PATTERNS = Kind("a pattern, or a list of patterns", _one_or_more(_pattern))
NAME = Kind("a name", _template)
NAMES = Kind("a name, or a list of names", _one_or_more(_template))
SIZE = Kind("a whole number, or an expression in quotes", _size)
SIZES = Kind("a list of whole numbers or expressions", _list_of(_size))
NAMED_SIZES = Kind("a table of whole numbers or expressions", _table_of(_size))
SHAPES = Kind("a table with a list of sizes for each name", _table_of(_list_of(_size), Pattern))
TABLE = Kind("a table", _of(dict))
LITERAL_NAMES = Kind("a table of strings", _table_of(_text))

_FILTERS = {"where": PATTERNS, "exclude": PATTERNS}
_PARTNER = {"other": NAME, "donor": TEXT, "keep": FLAG, **_FILTERS}
_ALONG = {"axis": WHOLE, "exclude": PATTERNS}

# The keys of each step are the parameters of the function of that name; `!` marks those that
# it needs. Recipes are stored, so nothing here may be removed or change its meaning.
OPERATIONS: dict[str, dict[str, Kind]] = {
    "select": {"pattern!": PATTERNS, **_FILTERS},
    "drop": {"pattern!": PATTERNS, **_FILTERS},
    "rename": {
        "rules": Kind("OLD=NEW, a list of those, or a table", _rules),
        "table": LITERAL_NAMES,
    },
    "graft": {
        "pattern!": PATTERNS,
        "donor!": TEXT,
        "to": NAME,
        "leftovers": TEXT,
        "any_shape": FLAG,
        **_FILTERS,
    },
    "cast": {
        "dtype!": Kind("a dtype such as fp32", _dtype),
        "pattern": PATTERNS,
        "keep_dtype": PATTERNS,
        "clamp": FLAG,
    },
    "fuse": {"pattern!": PATTERNS, "to!": NAME, "sizes": SIZES, "groups": SIZE, **_ALONG},
    "split": {"pattern!": PATTERNS, "to!": NAMES, "sizes!": SIZES, "groups": SIZE, **_ALONG},
    "stack": {"pattern!": PATTERNS, "to!": NAME, **_ALONG},
    "unstack": {"pattern!": PATTERNS, "to!": NAMES, **_ALONG},
    "rearrange": {"pattern!": PATTERNS, "axes!": TEXT, "sizes": NAMED_SIZES, **_FILTERS},
    "reduce": {
        "pattern!": PATTERNS,
        "axes!": TEXT,
        "reduction!": TEXT,
        "sizes": NAMED_SIZES,
        **_FILTERS,
    },
    "slice": {
        "pattern!": PATTERNS,
        "start": SIZE,
        "stop": SIZE,
        "step": SIZE,
        "axis": WHOLE,
        **_FILTERS,
    },
    "take": {
        "pattern!": PATTERNS,
        "indices!": Kind("a list of positions, or text such as '0..3,7'", _indices),
        "axis": WHOLE,
        **_FILTERS,
    },
    "flip": {"pattern!": PATTERNS, "axis": WHOLE, **_FILTERS},
    "diagonal": {"pattern!": PATTERNS, "axis": WHOLE, "extract": FLAG, **_FILTERS},
    "matmul": {"pattern!": PATTERNS, "to": NAME, **_PARTNER},
    "scale": {
        "pattern!": PATTERNS,
        "by": Kind("a number or a size", _of(int, float, str, check=arithmetic.names_in)),
        "power": NUMBER,
        **_PARTNER,
    },
    "add": {"pattern!": PATTERNS, "value": NUMBER, "times": NUMBER, **_PARTNER},
    "configure": {
        "set": TABLE,
        "sizes": NAMED_SIZES,
        "defaults": TABLE,
        "remove": Kind("a key, or a list of keys", _one_or_more(_text)),
        "clear": FLAG,
    },
    "expect": {
        "pattern": PATTERNS,
        "shapes": SHAPES,
        "optional": SHAPES,
        "count": NAMED_SIZES,
        "sizes": NAMED_SIZES,
        "dtype": Kind("a dtype, or a list of dtypes", _one_or_more(_dtype)),
        "config": Kind("a table", _table_of(_of(str, int, float, bool, list))),
        "complete": FLAG,
        "reason": TEXT,
    },
}

# What other tools call some of these.
SYNONYMS = {
    **dict.fromkeys(["cat", "concat", "concatenate", "join"], "fuse"),
    **dict.fromkeys(["transpose", "permute", "reshape", "squeeze", "unsqueeze"], "rearrange"),
    **dict.fromkeys(["delete", "remove"], "drop"),
    **dict.fromkeys(["mean", "sum"], "reduce"),
    **dict.fromkeys(["mul", "multiply"], "scale"),
    "chunk": "split",
}

# What the runner reads of any step but `expect`.
COMMON = {
    "lossy": Kind("true, or a sentence that says what is lost", _of(bool, str)),
    "neutral": NUMBER,
    "missing_ok": FLAG,
}
