"""Child processes that are killed when Python receives a termination signal.

Children stay in Python's process group, so whatever a terminal or a job scheduler sends to the group
reaches them as well. This module covers the signal that is sent to Python alone.
"""

import _thread
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from bbstan.errors import EngineError
from bbstan.runtime.cache import get_cache_directory

Arguments = Sequence[str | os.PathLike[str]]

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_IDLE_TIMEOUT_SECONDS = 1.0

_running_pids: set[int] = set()
_active_guard: "_SignalGuard | None" = None


def run_process(
    arguments: Arguments, *, cwd: str | Path | None = None, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a program to completion. `stdout` holds both of its streams; `env` replaces the environment."""
    with start_process(arguments, cwd=cwd, env=env) as child:
        output, _ = child.communicate()
    return subprocess.CompletedProcess(arguments, child.returncode, output)


@contextmanager
def start_process(
    arguments: Arguments, *, cwd: str | Path | None = None, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Start a program, for reading its output incrementally. An exception in the block kills it."""
    with kill_children_on_signal():
        raise_if_stopping()
        try:
            child = subprocess.Popen(
                arguments,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise EngineError(
                f"Cannot start {arguments[0]}: {error.strerror}. "
                "Check that it exists and that its directory permits execution."
            ) from error
        try:
            with child:
                try:
                    _running_pids.add(child.pid)
                    yield child
                except BaseException:
                    if child.poll() is None:
                        _kill_process_tree(child.pid)
                    raise
        finally:
            _running_pids.discard(child.pid)
        raise_if_stopping()


def get_programs_directory() -> Path:
    """Return the directory of compiled programs. bbstan owns any child whose executable is in it."""
    return get_cache_directory() / "programs"


def raise_if_stopping() -> None:
    """Propagate the main thread's interrupt to a worker, which would otherwise finish its queue."""
    if _active_guard is not None and _active_guard.is_stopping:
        _active_guard.last_activity = time.monotonic()
        raise KeyboardInterrupt


@contextmanager
def kill_children_on_signal() -> Iterator[None]:
    """Kill bbstan's child process trees if a signal interrupts the block. Create thread pools inside it.

    bbstan owns the children that it starts here, and those whose executable is a compiled program in the cache.
    The signal then has its usual effect. An ignored signal, or one whose handler returns, kills nothing. A
    signal whose default action terminates Python is raised again after the block's clean-up.
    """
    global _active_guard
    if _active_guard is not None or threading.current_thread() is not threading.main_thread():
        yield
        return
    guard = _SignalGuard()
    try:
        _active_guard = guard
        guard.install_handlers()
        yield
    finally:
        try:
            guard.finish_guard()
        finally:
            _active_guard = None


class _SignalGuard:
    """Wraps the signal handlers, since an exception alone blocks in a thread pool's shutdown."""

    def __init__(self) -> None:
        self.is_stopping = False
        self.last_activity = 0.0
        self._handlers: dict[int, Any] = {}
        self._fatal_signal: int | None = None
        self._is_finished = False
        self._kill_lock = threading.Lock()

    def install_handlers(self) -> None:
        for signal_number in _SIGNALS:
            handler = signal.getsignal(signal_number)
            if handler not in (None, signal.SIG_IGN):
                self._handlers[signal_number] = handler
                signal.signal(signal_number, self._handle_signal)

    def finish_guard(self) -> None:
        self._is_finished = True
        self.restore_handlers()
        with self._kill_lock:
            if self._fatal_signal is not None:
                signal.raise_signal(self._fatal_signal)

    def restore_handlers(self) -> None:
        for signal_number, handler in self._handlers.items():
            if signal.getsignal(signal_number) == self._handle_signal:
                signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        try:
            if self._handlers[signal_number] == signal.SIG_DFL:
                self._fatal_signal = signal_number
                raise SystemExit(128 + signal_number)
            self._handlers[signal_number](signal_number, frame)
        except BaseException:
            if not self.is_stopping:
                self.is_stopping = True
                self._kill_lock.acquire()
                # threading.Thread takes locks that the interrupted code may hold.
                _thread.start_new_thread(self._kill_until_finished, ())
            raise

    def _kill_until_finished(self) -> None:
        """Kill owned children repeatedly, since cmdstanpy starts the next chain when one ends."""
        try:
            self.last_activity = time.monotonic()
            while True:
                is_last = self._is_finished and not self._has_active_workers()
                if _kill_owned_children():
                    self.last_activity = time.monotonic()
                if is_last:
                    return
                time.sleep(0.02)
        finally:
            self._kill_lock.release()

    def _has_active_workers(self) -> bool:
        """Return True if threads may still start children, as after an interrupted pool shutdown."""
        others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
        is_recent = time.monotonic() - self.last_activity < _IDLE_TIMEOUT_SECONDS
        return is_recent and not all(thread.daemon for thread in others)


def _kill_owned_children() -> bool:
    """Kill the process tree of each child that bbstan owns. Return True if there was any."""
    import psutil

    programs = get_programs_directory().resolve()
    has_children = False
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            is_owned = child.pid in _running_pids or Path(child.exe()).is_relative_to(programs)
            if is_owned and child.status() != psutil.STATUS_ZOMBIE:
                _kill_process_tree(child.pid)
                has_children = True
    return has_children


def _kill_process_tree(pid: int) -> None:
    import psutil

    suspended: list[psutil.Process] = []
    pending_pids = [pid]
    try:
        while pending_pids:
            with suppress(psutil.Error):
                process = psutil.Process(pending_pids.pop())
                suspended.append(process)
                process.suspend()  # so that it starts nothing between the listing and the kill
                pending_pids += [child.pid for child in process.children()]
    finally:
        for process in reversed(suspended):
            with suppress(psutil.Error):
                process.kill()


def _reset_after_fork() -> None:
    global _active_guard
    if _active_guard is not None:
        _active_guard.restore_handlers()
    _active_guard = None
    _running_pids.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
