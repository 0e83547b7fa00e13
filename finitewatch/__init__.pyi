from finitewatch.client.client import Client

__all__ = ["Client"]
