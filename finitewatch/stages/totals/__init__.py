"""Tables of sums, which both stages add to: grouping, merging and row limits."""
