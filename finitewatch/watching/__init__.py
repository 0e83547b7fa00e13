"""Watches a PyTorch job from inside. docs/watching.md says what it sees and what it cannot."""
