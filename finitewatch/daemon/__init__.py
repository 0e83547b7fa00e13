"""Configures the other packages and runs them in threads. Imports any package but `cli`."""
