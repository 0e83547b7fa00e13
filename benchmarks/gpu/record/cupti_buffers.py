"""Record the raw bytes of CUPTI activity buffers, taken by a library that the driver injects."""

import argparse
import base64
import sys
import tempfile
from pathlib import Path

from native import build, layout, run

LIBRARY_FLAGS = ("-shared", "-Xcompiler", "-fPIC", "-cudart", "none")


def record(out: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        library = build("cupti_buffers_injection.cpp", Path(folder), *LIBRARY_FLAGS)
        library = library.rename(library.with_suffix(".so"))
        job = build("cupti_buffers_job.cu", Path(folder), cupti=False)
        status, report = run(job, CUDA_INJECTION64_PATH=str(library))
    for buffer in report["buffer"]:
        buffer["base64"] = base64.b64encode(bytes.fromhex(buffer.pop("hex"))).decode()
    kernels = report["kernel"]
    result = {
        "exit_status": status,
        "errors": report["error"],
        "unparsed": report["unparsed"],
        "cupti_version": next(iter(report["version"]), None),
        "byte_order": sys.byteorder,
        "record": next(iter(report["record"]), None),
        "fields": [{**field, "signed": bool(field["signed"])} for field in report["field"]],
        "clocks": report["clocks"],
        "launches": report["launch"],
        "dropped": sum(report["dropped"]),
        "other_kinds": report["other_kind"],
        "changed_by_decoding": report["changed_by_decoding"],
        "buffers": report["buffer"],
        "names": {str(kernel["name_pointer"]): kernel["name"] for kernel in kernels},
        "kernels": kernels,
    }
    (out / "cupti_buffers.json").write_text(layout(result) + "\n")
    launched = sum(launch["runs"] for launch in report["launch"])
    print(f"{len(kernels)} of {launched} kernels, errors: {report['error']}", file=sys.stderr)
    return status == 0 and not report["error"] and len(kernels) == launched


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    sys.exit(0 if record(parser.parse_args().out) else 1)
