"""Analyses, rooflines and explanations.

Imports `stages`, `metrics`, `files`, `protocol` and `yaml_file`.
"""
