"""The daemon's own columns. No counter's name starts with `_`."""

JOB = "_job"
NODE = "_node"
RANK = "_rank"
RECEIVED = "_received_at"
RECORD = "_record"  # numbers the records in the order of the journal
SLICE = "_slice"
TRAITS = "_traits"
FIRST = "_first"  # the earliest RECORD behind a row of totals

# The columns that say where a clean or quarantined record came from.
PROVENANCE = (RECORD, RECEIVED, NODE, RANK)

KINDS = ("nan", "posinf", "neginf", "out_of_range")


def own(name: str) -> str:
    """A column as it arrived, where a metric has the same name."""
    return f"_own:{name}"


def limited(name: str) -> str:
    """A column as formulas see it: NaN where it is out of range."""
    return f"_limited:{name}"
