from finitewatch.client.client import Client
from finitewatch.tensors.census import census
from finitewatch.tensors.replace import nan_to_num

__all__ = ["Client", "census", "nan_to_num"]
