"""Stores and queries the Parquet tables. Imports `reports`, `stages`, `metrics` and `protocol`."""
