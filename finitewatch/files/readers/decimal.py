"""The two decimal marks."""

from enum import StrEnum


class Decimal(StrEnum):
    POINT = "point"
    COMMA = "comma"
