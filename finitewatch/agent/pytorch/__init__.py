"""Feeds `steps` from a PyTorch job. See docs/reference/watching.md for what it can see."""
