"""Turns journal entries into totals and incidents. Imports `metrics`, `journal` and `protocol`.

Start with `pipeline.py`. Nothing here uses a socket, a file or a clock.
"""
