"""Builds the series at /metrics. Imports neither `api` nor `web`."""
