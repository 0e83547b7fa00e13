"""The readers for tables that use finitewatch's own column names."""
