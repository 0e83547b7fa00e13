"""What rocprof-compute's panels divide their counts by."""

from enum import StrEnum


class Norm(StrEnum):
    PER_KERNEL = "per_kernel"
    PER_WAVE = "per_wave"
    PER_CYCLE = "per_cycle"
    PER_SECOND = "per_second"
