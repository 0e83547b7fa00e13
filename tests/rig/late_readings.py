"""Makes CPU tensors answer as a GPU's do: only after `seal`, and not at the first `poll`."""

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.census.readings import Readings
from finitewatch.agent.pytorch import prober


class LateReading(Reading):
    """`true` is what the device knows."""

    def __init__(self, reading):
        super().__init__(reading.dtype)
        self.true = reading


class LateReadings(Readings):
    @staticmethod
    def answers_at_once(tensor):
        return False

    def __init__(self):
        super().__init__()
        self._taken, self._travelling, self._arriving = [], [], []

    def _take_on_cpu(self, tensors):
        return [self._late(each) for each in super()._take_on_cpu(tensors)]

    def flag(self, triggers, device, **options):
        return self._late(super().flag([_true(each) for each in triggers], device, **options))

    def is_unset(self, flag):
        return super().is_unset(_true(flag))

    def seal(self):
        self._travelling += self._taken
        self._taken = []

    def poll(self):
        for reading in self._arriving:
            reading.counts = reading.true.counts
        self._arriving, self._travelling = self._travelling, []
        return not self._arriving

    def _late(self, reading):
        self._taken.append(LateReading(reading))
        return self._taken[-1]


def _true(reading):
    return getattr(reading, "true", reading)


def install():
    prober.Readings = LateReadings
