"""Runs a job as a child process, and forwards signals and the exit status unchanged."""

import contextlib
import os
import signal
import threading
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

_FORWARDED = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
}
_SI_KERNEL = 0x80


def block_signals() -> set[int | signal.Signals]:
    """Blocks the signals that `wait` handles, and returns the old mask. Call before any thread."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})


def start(command: list[str], environ: Mapping[str, str], mask: set[int | signal.Signals]) -> int:
    # Python ignores these two signals, and a child would inherit that setting.
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawnp(command[0], command, environ, setsigmask=mask, setsigdef=defaults)


class Ended(NamedTuple):
    code: int  # or minus the number of the signal that killed the job
    stopped_by: int | None = None  # SIGINT or SIGTERM, if the job was sent one

    @property
    def reported_code(self) -> int:
        """torchrun exits with 1 when it is stopped, which would read as a failure of the job."""
        if self.code > 0 and self.stopped_by:
            return 128 + self.stopped_by
        return self.code if self.code >= 0 else 128 - self.code


def wait(pid: int) -> Ended:
    # Not `sigtimedwait`: Python returns a random signal from it after a stop, as by Ctrl-Z.
    threading.Thread(target=_signal_end, args=(pid, threading.get_ident()), daemon=True).start()
    stopped_by = None
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return Ended(os.waitstatus_to_exitcode(status), stopped_by)
        info = signal.sigwaitinfo({*_FORWARDED, signal.SIGCHLD})
        if info.si_signo == signal.SIGCHLD:
            continue
        if info.si_signo in (signal.SIGINT, signal.SIGTERM):
            stopped_by = info.si_signo
        # The terminal sends Ctrl-C to the job too. A second SIGINT could abort the job's clean-up.
        is_from_terminal = info.si_code == _SI_KERNEL and info.si_signo != signal.SIGHUP
        if not is_from_terminal:
            os.kill(pid, info.si_signo)


def _signal_end(pid: int, waiting_thread: int) -> None:
    """The kernel's own SIGCHLD may go to a thread that a library started, which ignores it."""
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    signal.pthread_kill(waiting_thread, signal.SIGCHLD)


def exit_by_signal(number: int) -> NoReturn:
    """Ends this process by the signal that killed the job, without writing a core file."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
    raise SystemExit(128 + number)
