"""The readers for Nsight Compute and Nsight Systems."""
