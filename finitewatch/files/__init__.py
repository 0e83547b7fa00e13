"""Reads profilers' files and saved tensors, and sends the profilers' records to a daemon.

Imports `agent`, `protocol` and `storage`.
"""
