"""Counts of invalid values in words, as jobs and the daemon both print them."""


def spell_counts(nan: int, posinf: int, neginf: int) -> str:
    kinds = ((nan, "NaN"), (posinf, "+Inf"), (neginf, "-Inf"))
    parts = [f"{count:,} {name}" for count, name in kinds if count]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
