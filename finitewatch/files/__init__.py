"""Reads profilers' files and sends them to a daemon. Imports `agent` and `protocol`."""
