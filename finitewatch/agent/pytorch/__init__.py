"""Watches a PyTorch job and feeds `steps`. May import any part of `agent` but `api` and `launch`.

An event goes from `patches` through `Session` and `Guard` to `Watcher`, which has `Prober` read
tensors and `TrainingLoop` group them into turns. See docs/reference/watching.md for what is seen.
"""
