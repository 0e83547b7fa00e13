"""The reader for Nsight Compute."""
