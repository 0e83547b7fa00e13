"""The addresses that collectors listen on."""

import re

_TCP = re.compile(r"(?:tcp://)?(\[[0-9A-Fa-f:.]+\]|[\w.*-]+):(\d{1,5}|\*)")


def split_address(address: str) -> tuple[str, int] | None:
    """The host, without brackets, and the port of `[tcp://]HOST:PORT`. Port `*` gives 0."""
    match = _TCP.fullmatch(address)
    if match is None:
        return None
    port = 0 if match[2] == "*" else int(match[2])
    return (match[1].strip("[]"), port) if port <= 65_535 else None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_endpoint(endpoint: str) -> str:
    """Returns the endpoint in ZeroMQ's syntax: `host:1` gives `tcp://host:1`."""
    if endpoint.startswith("ipc://") and endpoint != "ipc://":
        return endpoint
    if address := split_address(endpoint):
        return f"tcp://{join_address(*address)}"
    raise ValueError(f"{endpoint!r} is no endpoint; write tcp://HOST:PORT or ipc://PATH")


def with_host(address: str, host: str) -> str:
    """If `address` stands for every interface, returns it with `host` in that place."""
    host = f"[{host}]" if ":" in host else host
    return re.sub(r"(?<=://)(0\.0\.0\.0|\[::\]|\*)(?=:)", lambda _: host, address)
