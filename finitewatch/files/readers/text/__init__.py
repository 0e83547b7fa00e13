"""Parses CSV, JSON and numbers for the readers."""
