"""The messages and record types that senders and the daemon agree on. Imports no other package.

docs/reference/protocol.md is the specification.
"""
