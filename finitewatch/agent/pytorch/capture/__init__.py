"""Saves a bad step of a PyTorch job, and puts it back into a new run of that job."""
