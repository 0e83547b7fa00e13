"""Sends profilers' files to the daemon, each file once."""
