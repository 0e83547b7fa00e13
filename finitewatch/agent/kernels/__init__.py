"""Times kernels, and makes kernel records with FLOPs and bytes estimated from operators' shapes.

Imports nothing else from finitewatch. Only `profiler_scheduler` imports PyTorch.
"""
