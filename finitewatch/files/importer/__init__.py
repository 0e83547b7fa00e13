"""Sends profilers' files to the daemon. Imports `readers`, `agent.client` and `protocol`."""
