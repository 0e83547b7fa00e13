"""Metric packs: formulas and the limits of counters, built in or from the user's files."""
