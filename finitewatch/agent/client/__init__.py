"""Queues a job's records and sends them to the daemon from a background thread.

    Client -> Sender -> Outbox -> Link -> Connection

Imports `protocol` and `agent.census`, and never Polars.
"""
