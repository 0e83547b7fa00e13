"""Makes CPU tensors answer as a GPU's do: only after `seal`, and not at the first `poll`."""

from finitewatch.agent.census.readings import Reading, Readings
from finitewatch.agent.pytorch import prober


class LateReadings(Readings):
    @staticmethod
    def answers_at_once(tensor):
        return False

    def __init__(self):
        super().__init__()
        self._taken, self._travelling, self._arriving = [], [], []

    def take(self, tensor):
        true = super().take(tensor)
        self._taken.append((Reading(true.dtype), true.counts))
        return self._taken[-1][0]

    def seal(self):
        self._travelling += self._taken
        self._taken = []

    def poll(self):
        for reading, counts in self._arriving:
            reading.counts = counts
        self._arriving, self._travelling = self._travelling, []
        return not self._arriving


def install():
    prober.Readings = LateReadings
