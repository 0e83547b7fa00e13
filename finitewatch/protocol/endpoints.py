"""The addresses that collectors listen on."""

import re

_TCP = re.compile(r"(?:tcp://)?(\[[0-9A-Fa-f:.]+\]|[\w.*-]+):(\d{1,5}|\*)")


def split_address(address: str) -> tuple[str, int] | None:
    """The host, without brackets, and the port of `[tcp://]HOST:PORT`. Port 0 is any free one."""
    match = _TCP.fullmatch(address)
    if match is None:
        return None
    port = 0 if match[2] == "*" else int(match[2])
    return (match[1].strip("[]"), port) if port <= 65_535 else None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_endpoint(endpoint: str) -> str:
    """The endpoint as ZeroMQ spells it."""
    if endpoint.startswith("ipc://") and endpoint != "ipc://":
        return endpoint
    if address := split_address(endpoint):
        return f"tcp://{join_address(*address)}"
    raise ValueError(f"{endpoint!r} is no endpoint; write tcp://HOST:PORT or ipc://PATH")
