"""Computes the metrics of a whole capture, or of a daemon's job, for `analyze`."""
