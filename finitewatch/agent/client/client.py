"""The public client."""

import atexit
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from finitewatch.agent.client import identity
from finitewatch.agent.client.device_timers import DeviceTimer
from finitewatch.agent.client.errors import error_name, uncaught_error
from finitewatch.agent.client.launches import HostTimer
from finitewatch.agent.client.outbox import Stats
from finitewatch.agent.client.sender import Options, Sender
from finitewatch.agent.client.tables import to_table
from finitewatch.protocol.endpoints import check_endpoint
from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.gpu_records import to_gpu_table
from finitewatch.protocol.keys import KEY_FILE, SERVER_KEY_FILE, read_client_keys
from finitewatch.protocol.limits import DEFAULT_ENDPOINT
from finitewatch.protocol.record_types import GPUS
from finitewatch.protocol.source import Source, decode_source
from finitewatch.protocol.tensor_records import Row

_log = logging.getLogger("finitewatch")

_MIN_BUFFER_BYTES = 64 << 10


class Client:
    """Sends kernel and tensor records to a daemon, from a background thread.

    Unless `block` is set, no call waits for the daemon, and none raises because the daemon is slow
    or down: records that do not fit in `buffer_bytes` are dropped, counted and reported. Any part
    of the job's identity that is not given comes from Slurm, Kubernetes or torchrun. A client may
    be used from several threads and after `fork`, and is closed at exit. See
    docs/reference/python.md.
    """

    _POLLS = True

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        job_id: str | int | None = None,
        attempt: int | None = None,
        node: str | None = None,
        rank: int | None = None,
        gpu_model: str | None = None,
        gpu_uuid: str | None = None,
        variables: Mapping[str, int | float | str] | None = None,
        ceilings: Mapping[str, Any] | None = None,
        block: bool = False,
        buffer_bytes: int = 64 << 20,
        close_timeout: float = 2.0,
        key_file: str | Path | None = None,
        server_key_file: str | Path | None = None,
    ) -> None:
        if buffer_bytes < _MIN_BUFFER_BYTES:
            raise ValueError(f"buffer_bytes must be {_MIN_BUFFER_BYTES} or more")
        if not 0 <= close_timeout <= 86_400:
            raise ValueError("close_timeout must be from 0 to 86400 seconds")
        identity.drop_inherited(os.environ)
        given = {
            "job_id": None if job_id is None else str(job_id),
            "attempt": attempt,
            "node": node,
            "rank": rank,
            "gpu_model": gpu_model,
            "gpu_uuid": gpu_uuid,
            "variables": variables and {name: _python_scalar(v) for name, v in variables.items()},
            "ceilings": _ceilings_from_environment() if ceilings is None else ceilings,
        }
        source = Source.from_fields(
            identity.launcher_fields(os.environ, socket.gethostname(), os.getpid())
            | identity.gpu_fields()
            | identity.owner_fields(os.environ, self._script())
            | {"program": identity.program()}
            | self._extra_source_fields()
            | {name: _python_scalar(value) for name, value in given.items() if value is not None}
        ).encode()
        self.job_id = decode_source(source).job_id
        endpoint = _default_endpoint() if endpoint is None else check_endpoint(endpoint)
        key_files = (
            key_file or os.environ.get(KEY_FILE),
            server_key_file or os.environ.get(SERVER_KEY_FILE),
        )
        if key_file or server_key_file:  # a bad argument raises; a bad environment is only logged
            read_client_keys(*key_files)
        self._options = Options(
            endpoint, source, block, buffer_bytes, close_timeout, key_files, self._POLLS
        )
        self._start_lock = threading.RLock()
        self._sender: Sender | None = None
        self._start()

    def send(self, records: Any) -> bool:
        """Queue a copy of `records`, a row per launch. False if any had to be dropped.

        Takes a dict of columns, in which a single value stands for every row; a list of dicts;
        or an Arrow, Polars or pandas table.
        """
        return (self._sender or self._start()).send(to_table(records))

    def kernel(
        self, name: str, /, *, stream: Any = None, **columns: Any
    ) -> AbstractContextManager[None]:
        """Time a `with` block as one launch: on the host, or on a `stream` of the device.

        `stream` is a PyTorch or CuPy stream, or a PyOpenCL queue with profiling enabled.
        """
        sender = self._sender or self._start()
        if stream is None:
            return HostTimer(sender.launches, name, columns)
        return DeviceTimer(sender.device_timers, stream, name, columns)

    def kernel_event(self, name: str, event: Any, /, **columns: Any) -> None:
        """Record the launch behind a PyOpenCL event, with the device's own start and end."""
        (self._sender or self._start()).device_timers.add_event(name, event, columns)

    def observe(
        self, name: str, array: Any, *, step: int | None = None, phase: str = "forward"
    ) -> None:
        """Send the census of a NumPy, PyTorch or PyOpenCL array. Its values are not sent."""
        (self._sender or self._start()).observations.add(name, array, step, phase)

    def flush(self, timeout: float | None = 5.0) -> bool:
        """True once the daemon has acknowledged every record queued so far.

        False if the time ran out, or if the daemon has refused records since the last flush.
        """
        return (self._sender or self._start()).flush(timeout)

    @property
    def stats(self) -> Stats:
        """This process's records counted by outcome, and the reasons for refusals."""
        return (self._sender or self._start()).stats()

    def close(self) -> None:
        """Deliver what can be delivered within `close_timeout`, and say goodbye."""
        _close([self])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        _close([self], error)

    def _script(self) -> str | None:
        return getattr(sys.modules.get("__main__"), "__file__", None)

    def _extra_source_fields(self) -> dict[str, Any]:
        return {}

    def _start(self) -> Sender:
        with self._start_lock:
            if self._sender is None:
                self._sender = Sender(self._options)
                _open_clients.add(self)
                _close_when_a_worker_exits()
            return self._sender


class InternalClient(Client):
    """The client of finitewatch's own commands and probes, with methods that are not public."""

    _POLLS = False  # it times no launches

    def __init__(
        self,
        *args: Any,
        world_size: int | None = None,
        imported: bool = False,
        reporter: str | None = None,
        script: str | None = None,
        **options: Any,
    ) -> None:
        self._given_script = script
        self._extra_fields = {"world_size": world_size, "imported": imported, "reporter": reporter}
        super().__init__(*args, **options)

    def send_tensor_records(self, rows: Sequence[Row]) -> None:
        (self._sender or self._start()).tensor_rows.add(rows)

    def send_gpu_records(self, rows: Sequence[Row]) -> None:
        (self._sender or self._start()).send(to_gpu_table(rows), GPUS)

    def count_dropped(self, records: int, why: str) -> None:
        (self._sender or self._start()).count_dropped(records, why)

    def set_exit_code(self, code: int, error: Exception | None = None) -> None:
        sender = self._sender or self._start()
        sender.exit_code, sender.error = code, error_name(error)

    def abandon(self) -> None:
        """Close without waiting. The thread goes on sending for up to `close_timeout`."""
        _open_clients.discard(self)
        if self._sender is not None:
            self._sender.begin_close()

    def _extra_source_fields(self) -> dict[str, Any]:
        return self._extra_fields

    def _script(self) -> str | None:
        return self._given_script or super()._script()


def _python_scalar(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _default_endpoint() -> str:
    # A bad site-wide setting must not fail every job, so the background thread logs it instead.
    endpoint = os.environ.get("FINITEWATCH_ENDPOINT", "").strip() or DEFAULT_ENDPOINT
    try:
        return check_endpoint(endpoint)
    except ValueError:
        return endpoint


def _ceilings_from_environment() -> dict[str, Any] | None:
    path = os.environ.get("FINITEWATCH_CEILINGS")
    try:
        return asdict(identity.read_ceilings(Path(path))) if path else None
    except FieldError as error:
        _log.warning("finitewatch ignores FINITEWATCH_CEILINGS: %s", error)
        return None


_open_clients: set[Client] = set()
_hooked_pid = 0


def _close(clients: list[Client], error: BaseException | None = None) -> None:
    """Closes the clients concurrently, so that their timeouts do not add up."""
    senders = [c._sender for c in clients if c in _open_clients and c._sender is not None]
    _open_clients.difference_update(clients)
    for sender in senders:
        sender.error = sender.error or error_name(error)
        if isinstance(error, KeyboardInterrupt):
            sender.exit_code = 128 + signal.SIGINT
        sender.begin_close()
    for sender in senders:
        sender.finish_close()


def _close_all() -> None:
    _close(list(_open_clients), uncaught_error())


def _close_when_a_worker_exits() -> None:
    """A `multiprocessing` child, such as a DataLoader worker, exits without running atexit."""
    global _hooked_pid
    util = sys.modules.get("multiprocessing.util")
    if util is not None and _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        util.Finalize(None, _close_all, exitpriority=0)
        # A new child imports the job's module, which may create a client, and then clears all
        # finalizers. The after-fork hooks run later, so this one registers the finalizer again.
        util.register_after_fork(
            _close_all, lambda close: util.Finalize(None, close, exitpriority=0)
        )


def _after_fork() -> None:
    """A child has no thread and no usable socket, and must not send its parent's records."""
    for client in _open_clients:
        client._start_lock = threading.RLock()
        client._sender = None


atexit.register(_close_all)
os.register_at_fork(after_in_child=_after_fork)
