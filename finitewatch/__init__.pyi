from finitewatch.client.client import Client
from finitewatch.tensors.census import census
from finitewatch.tensors.replace import nan_to_num
from finitewatch.watching.api import set_step, watch

__all__ = ["Client", "census", "nan_to_num", "set_step", "watch"]
