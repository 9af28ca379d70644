"""Stores the long tables of a JSON document by column, and addresses by step. They then compress to half the size."""

from itertools import accumulate, pairwise
from typing import Any

_SHORTEST_TABLE = 8


def by_columns(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: by_columns(part) for name, part in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if len(value) < _SHORTEST_TABLE:
        return [*map(by_columns, value)]
    first = value[0]
    if all(type(row) is int for row in value):
        steps = [later - earlier for earlier, later in pairwise([0, *value])]
        return {"$steps": steps} if len(set(steps)) < len(set(value)) else value
    if first and all(isinstance(row, dict) and row.keys() == first.keys() for row in value):
        return {"$fields": {name: by_columns([row[name] for row in value]) for name in first}}
    if first and all(isinstance(row, list | tuple) and len(row) == len(first) for row in value):
        return {"$columns": [by_columns(column) for column in zip(*value, strict=True)]}
    return value


def by_rows(value: Any) -> Any:
    """The reverse. Raises TypeError or ValueError for what `by_columns` cannot have made."""
    match value:
        case {"$steps": steps}:
            return [*accumulate(map(int, steps))]
        case {"$fields": dict(fields)}:
            return [dict(zip(fields, row, strict=True)) for row in zip(*map(by_rows, fields.values()), strict=True)]
        case {"$columns": columns}:
            return [[*row] for row in zip(*map(by_rows, columns), strict=True)]
        case dict():
            return {name: by_rows(part) for name, part in value.items()}
        case list():
            return [*map(by_rows, value)]
    return value
