"""The files that `run --capture` writes, and the verdict that `replay` draws from them.

Imports `protocol`, and no framework.
"""
