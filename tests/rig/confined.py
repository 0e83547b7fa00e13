"""Runs a command under a systemd unit's filter of system calls and address families.

No systemd runs in the tests, so this builds the same seccomp filter with the same library:
`python -P confined.py UNIT COMMAND...`. What the unit would refuse kills the process.
"""

import ctypes
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

_ALLOW, _KILL_PROCESS = 0x7FFF0000, 0x80000000
_EQUAL = 4


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("unused", ctypes.c_uint64),
    )


def settings(unit, key):
    lines = unit.read_text().replace("\\\n", " ").splitlines()
    return [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]


def _expand(names):
    calls = {name for name in names if not name.startswith("@")}
    if groups := set(names) - calls:
        listing = subprocess.check_output(["systemd-analyze", "syscall-filter", *groups], text=True)
        members = [line.strip() for line in listing.splitlines() if line.startswith(" ")]
        calls |= _expand([name for name in members if not name.startswith("#")])
    return calls


def _confine(unit):
    allowed = set()
    for line in settings(unit, "SystemCallFilter"):
        calls = _expand(line.lstrip("~").split())
        allowed = allowed - calls if line.startswith("~") else allowed | calls
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(_KILL_PROCESS))
    for name in allowed - {"socket"}:
        if (number := seccomp.seccomp_syscall_resolve_name(name.encode())) >= 0:
            seccomp.seccomp_rule_add_array(context, _ALLOW, number, 0, None)
    number = seccomp.seccomp_syscall_resolve_name(b"socket")
    for family in settings(unit, "RestrictAddressFamilies")[0].split():
        comparison = _Comparison(0, _EQUAL, getattr(socket, family))
        seccomp.seccomp_rule_add_array(context, _ALLOW, number, 1, ctypes.byref(comparison))
    assert seccomp.seccomp_load(context) == 0


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _confine(Path(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])
