"""Stores and queries the Parquet tables.

Imports `reports`, `stages`, `metrics`, `protocol` and `storage`.
"""
