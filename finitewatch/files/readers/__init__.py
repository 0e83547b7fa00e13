"""Turns profilers' files into kernel records. `formats.py` lists the readers.

Imports `protocol`, and `agent.kernels` for PyTorch's traces.
"""
