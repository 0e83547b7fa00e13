"""Serves snapshots as series, JSON and pages. Imports any package but `daemon` and `cli`."""
