"""Counts and replaces NaN and Inf in NumPy, PyTorch and PyOpenCL arrays.

A census is an array's counts of NaN, +Inf and -Inf, with its largest finite magnitude. The package
imports `protocol`. It loads PyTorch, Triton or PyOpenCL only for an array that needs them.
"""
