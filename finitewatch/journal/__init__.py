"""The durable log between the collector and the stages. Imports `protocol`.

`entry.py` has the interface, which `local` and `jetstream` implement.
"""
