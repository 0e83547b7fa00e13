"""`finitewatch ceilings`."""

import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from finitewatch.cli import terminal
from finitewatch.cli.terminal import Format, FormatOption, fail, say
from finitewatch.protocol.source import Ceilings
from finitewatch.reports.roofline.captions import scaled


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    GPU = "gpu"


def ceilings(
    device: Annotated[
        Device, typer.Option(help="What to measure. auto takes the GPU if PyTorch sees one.")
    ] = Device.AUTO,
    duration: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="About how long to measure.")
    ] = 5.0,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Also write a FINITEWATCH_CEILINGS file."
        ),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Measure this machine's roof: its memory bandwidth and its peak FLOP rates."""
    roof = _measure(device, duration)
    rows = [(name, rate, "B/s") for name, rate in roof.bandwidth.items()]
    rows += [(name, rate, "FLOP/s") for name, rate in roof.compute.items()]
    if form is Format.JSON:
        terminal.print_json(asdict(roof))
    elif form is Format.CSV:
        terminal.print_csv(["ceiling", "rate", "unit"], rows)
    else:
        cells = [(name, scaled(rate, unit)) for name, rate, unit in rows]
        terminal.print_table(["ceiling", "rate"], cells, numbers=["rate"])
    say(str(roof.origin))
    if output:
        terminal.write_file(output, json.dumps(asdict(roof), indent=2).encode() + b"\n")


def _measure(device: Device, seconds: float) -> Ceilings:
    from finitewatch.reports.roofline.measure_cpu import measure_cpu
    from finitewatch.reports.roofline.measure_gpu import NoGpuError, measure_gpu

    if device is not Device.CPU:
        try:
            return measure_gpu(seconds)
        except NoGpuError as error:
            if device is Device.GPU:
                fail(error)
            say(f"measuring the CPU: {error}")
    return measure_cpu(seconds)
