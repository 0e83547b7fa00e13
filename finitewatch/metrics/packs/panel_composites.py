"""COLLECT_SUM and WEIGHTED_AVG, with which a panel combines other rows of the same table."""

import re
from collections.abc import Mapping
from typing import Any

_COMPOSITE = re.compile(r"(COLLECT_SUM|WEIGHTED_AVG)\s*\((.*)\)", re.DOTALL)
_WEIGHTS, _COUNTER = "_weighted_avg", "weight_counter"


def expanded(row: str, key: str, rows: Mapping[str, Any], outer: tuple[str, ...] = ()) -> str:
    """The formula of a row's column `key`, with those of the rows that it names in their place."""
    formula = str(rows[row][key]).strip()
    if (found := _COMPOSITE.fullmatch(formula)) is None:
        return formula
    parts = {}
    for name in (name.strip(" \t\n'\"") for name in found[2].split(",")):
        if name in (*outer, row):
            raise ValueError(f"{found[1]} makes {name} a part of itself")
        part = rows.get(name)
        own_key = next(
            (k for k in (key, "avg", "value") if isinstance(part, dict) and part.get(k)), None
        )
        if own_key is None:
            raise ValueError(f"{found[1]} names {name!r:.60}, which is no row of this table")
        parts[name] = f"({expanded(name, own_key, rows, (*outer, row))})"
    if found[1] == "COLLECT_SUM":
        return " + ".join(parts.values())
    weights = {name: f"SUM({_weight(rows[row], name)})" for name in parts}
    # A part without weight is usually 0 / 0.
    terms = (
        f"({parts[name]} * {weight} if {weight} != 0 else 0)" for name, weight in weights.items()
    )
    return f"({' + '.join(terms)}) / ({' + '.join(weights.values())})"


def _weight(row: Mapping[str, Any], part: str) -> str:
    try:
        return str(row[_WEIGHTS][part][_COUNTER])
    except (KeyError, TypeError):
        raise ValueError(f"WEIGHTED_AVG needs a {_COUNTER} for {part} under {_WEIGHTS}") from None
