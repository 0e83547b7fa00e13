"""The durable log between the collector and the stages. Imports `protocol` and `storage`.

`entry.py` has the interface, which `local` and `jetstream` implement.
"""
