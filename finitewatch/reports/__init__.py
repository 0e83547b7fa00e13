"""Analyses, rooflines and explanations. Imports `stages`, `metrics`, `files` and `protocol`."""
