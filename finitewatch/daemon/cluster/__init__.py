"""Runs a daemon as part of a cluster. Needs the `nats` extra, so import it only on demand."""
