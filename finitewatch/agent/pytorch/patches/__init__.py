"""Wraps PyTorch's functions so that they send events to `Session`. No wrapper changes a result.

Only `api` imports this package, and it reaches the watcher only through `session`.
"""
