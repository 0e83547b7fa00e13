"""Record NVML's replies, values and errors alike, to the queries of a health check.

Only reads, and asks for no UUID, serial number or bus address.
"""

import argparse
import ctypes
import sys
import time
from itertools import product
from pathlib import Path
from typing import Any

import pynvml
from native import layout

WAITS_MS = (0, 200)
ERROR_TYPES = ("NVML_MEMORY_ERROR_TYPE_CORRECTED", "NVML_MEMORY_ERROR_TYPE_UNCORRECTED")
COUNTER_TYPES = ("NVML_VOLATILE_ECC", "NVML_AGGREGATE_ECC")
PLAIN_QUERIES = (
    "Name",
    "EccMode",
    "RemappedRows",
    "RowRemapperHistogram",
    "RetiredPagesPendingStatus",
    "SupportedClocksEventReasons",
    "CurrentClocksEventReasons",
    "CurrentClocksThrottleReasons",
    "SupportedEventTypes",
    "PerformanceState",
    "PowerUsage",
    "EnforcedPowerLimit",
    "TotalEnergyConsumption",
    "PcieReplayCounter",
)
FIELD_PREFIXES = (
    "NVML_FI_DEV_CLOCKS_EVENT_REASON_",
    "NVML_FI_DEV_GET_GPU_RECOVERY_ACTION",
    "NVML_FI_DEV_MEMORY_TEMP",
    "NVML_FI_DEV_REMAPPED_",
)
# The member of a field's union that each NVML_VALUE_TYPE selects.
VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


def constants(*prefixes: str) -> list[str]:
    return [n for n in dir(pynvml) if n.startswith(prefixes) and not n.endswith("_COUNT")]


def plain(value: Any) -> Any:
    """Turn a reply into JSON's types. A handle is an address, so it becomes a placeholder."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | ctypes.Array):
        return [plain(item) for item in value]
    if isinstance(value, ctypes.Structure):
        fields = {name: plain(getattr(value, name)) for name, *_ in value._fields_}
        if isinstance(value, pynvml.c_nvmlFieldValue_t) and value.nvmlReturn == 0:
            fields["value"] = getattr(value.value, VALUE_MEMBERS[value.valueType])
        return fields
    return None if isinstance(value, ctypes.Union) else "<handle>"


class Recorder:
    def __init__(self) -> None:
        self.replies: list[dict[str, Any]] = []

    def ask(self, function: str, *arguments: Any) -> Any:
        """Call pynvml and keep the reply. A string among the arguments names a constant."""
        reply = {"call": function, "arguments": plain(arguments)}
        self.replies.append(reply)
        started = time.perf_counter()
        try:
            values = [getattr(pynvml, a) if isinstance(a, str) else a for a in arguments]
            value = getattr(pynvml, function)(*values)
            reply["value"] = plain(value)
        except (pynvml.NVMLError, AttributeError) as error:
            # AttributeError: this version of the binding lacks the name.
            value = None
            reply["error_class"] = type(error).__name__
            reply["error_code"] = getattr(error, "value", None)
            reply["error"] = str(error)
        reply["took_us"] = round((time.perf_counter() - started) * 1e6)
        return value


def ask_memory(nvml: Recorder, device: Any) -> None:
    for types in product(ERROR_TYPES, COUNTER_TYPES):
        nvml.ask("nvmlDeviceGetTotalEccErrors", device, *types)
        for location in constants("NVML_MEMORY_LOCATION_"):
            nvml.ask("nvmlDeviceGetMemoryErrorCounter", device, *types, location)
    for cause in constants("NVML_PAGE_RETIREMENT_CAUSE_"):
        nvml.ask("nvmlDeviceGetRetiredPages", device, cause)
        nvml.ask("nvmlDeviceGetRetiredPages_v2", device, cause)


def ask_temperatures(nvml: Recorder, device: Any) -> None:
    nvml.ask("nvmlDeviceGetTemperature", device, "NVML_TEMPERATURE_GPU")
    nvml.ask("nvmlDeviceGetTemperatureV", device, "NVML_TEMPERATURE_GPU")
    for threshold in constants("NVML_TEMPERATURE_THRESHOLD_"):
        nvml.ask("nvmlDeviceGetTemperatureThreshold", device, threshold)


def ask_violations(nvml: Recorder, device: Any) -> None:
    for policy in constants("NVML_PERF_POLICY_"):
        nvml.ask("nvmlDeviceGetViolationStatus", device, policy)


def ask_events(nvml: Recorder, device: Any) -> None:
    events = nvml.ask("nvmlEventSetCreate")
    if events is not None:
        nvml.ask("nvmlDeviceRegisterEvents", device, "nvmlEventTypeXidCriticalError", events)
        for wait_ms in WAITS_MS:
            nvml.ask("nvmlEventSetWait_v2", events, wait_ms)
        nvml.ask("nvmlEventSetFree", events)


def ask_device(nvml: Recorder, device: Any) -> None:
    for query in PLAIN_QUERIES:
        nvml.ask(f"nvmlDeviceGet{query}", device)
    ask_memory(nvml, device)
    ask_temperatures(nvml, device)
    for field in constants(*FIELD_PREFIXES):
        nvml.ask("nvmlDeviceGetFieldValues", device, [getattr(pynvml, field)])
    # Before and after the wait, which shows the units of both times in the reply.
    ask_violations(nvml, device)
    ask_events(nvml, device)
    ask_violations(nvml, device)


def record(out: Path) -> bool:
    nvml = Recorder()
    try:
        nvml.ask("nvmlInit")
        for query in ("DriverVersion", "NVMLVersion", "CudaDriverVersion"):
            nvml.ask(f"nvmlSystemGet{query}")
        count = nvml.ask("nvmlDeviceGetCount")
        device = nvml.ask("nvmlDeviceGetHandleByIndex", 0)
        if device is not None:
            ask_device(nvml, device)
            # The reply for a device that is not there.
            nvml.ask("nvmlDeviceGetHandleByIndex", count or 1)
        nvml.ask("nvmlShutdown")
    finally:
        used = {a for reply in nvml.replies for a in reply["arguments"] if isinstance(a, str)}
        used.update(constants("nvmlClocksEventReason", "nvmlEventType", *FIELD_PREFIXES))
        values = {name: getattr(pynvml, name) for name in sorted(used) if hasattr(pynvml, name)}
        text = layout({"constants": values, "replies": nvml.replies})
        (out / "nvml_replies.json").write_text(text + "\n")
    return device is not None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    sys.exit(0 if record(parser.parse_args().out) else 1)
