"""Finds the origin inside `torch.compile`. Imports neither `patches` nor the watcher.

Nothing is added to a graph. Each step reads the graph's results, and a call whose results are
invalid is run again, eagerly, on copies of its inputs.
"""
