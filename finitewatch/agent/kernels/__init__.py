"""Makes kernel records from the profiler, with FLOPs and bytes estimated from shapes.

Imports nothing else from finitewatch. Only `profiler_scheduler` imports PyTorch.
"""
