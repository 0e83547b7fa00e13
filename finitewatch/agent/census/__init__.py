"""Counting and replacing NaN and Inf in arrays. This runs inside jobs."""
