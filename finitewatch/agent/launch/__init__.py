"""Starts a job so that each of its Python processes is watched.

Imports `options` and `capture`, and no framework.
"""
