"""Saves a bad step of a PyTorch job, and restores it in a new run of that job.

Imports neither `patches` nor the watcher.
"""
