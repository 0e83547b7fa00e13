"""Feeds `steps` from a PyTorch job. docs/watching.md says what it sees and what it cannot."""
