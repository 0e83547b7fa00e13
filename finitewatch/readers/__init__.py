"""Profiler files, turned into kernel records."""
