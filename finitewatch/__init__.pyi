from finitewatch.agent.api import set_step, watch
from finitewatch.agent.census.census import census
from finitewatch.agent.census.replace import nan_to_num
from finitewatch.agent.client.client import Client

__all__ = ["Client", "census", "nan_to_num", "set_step", "watch"]
