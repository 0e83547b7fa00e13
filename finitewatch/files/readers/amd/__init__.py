"""The readers for AMD's profilers."""
