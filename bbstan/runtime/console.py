"""Messages and progress bars. Both go to standard error, so that results can be piped."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

DISPLAY_DELAY_SECONDS = 0.5
"""A shorter phase draws no bar, which would only flicker."""

_silent = ContextVar("silent", default=False)
_display: ContextVar["Progress | None"] = ContextVar("display", default=None)
_is_command_line = ContextVar("is_command_line", default=False)


def log_message(message: str) -> None:
    """Print a message to standard error, unless messages are suppressed."""
    if not _silent.get():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Suppress messages and progress bars in this thread, as for an internal run."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


@contextmanager
def use_command_line_options() -> Iterator[None]:
    """Make `select_option_text` spell options as the commands do."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def select_option_text(python: str, command_line: str) -> str:
    """Return the spelling of an option for the interface that the user called."""
    return command_line if _is_command_line.get() else python


@contextmanager
def show_progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar, which is drawn only on a terminal. It also serves as a decorator.

    Without `total` the bar shows only that the phase is running. A nested phase gets a line below its parent's.
    """
    display = _display.get()
    if _silent.get() or not (display or sys.stderr.isatty()):
        yield lambda _amount: None
        return

    from rich.markup import escape

    with nullcontext(display) if display else _open_display() as bars:
        task = bars.add_task(escape(description), total=total)
        try:
            yield lambda amount: bars.advance(task, amount)
        finally:
            bars.remove_task(task)


@contextmanager
def _open_display() -> Iterator["Progress"]:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    timer, token = threading.Timer(DISPLAY_DELAY_SECONDS, display.start), _display.set(display)
    try:
        timer.start()
        yield display
    finally:
        _display.reset(token)
        timer.cancel()
        timer.join()
        if display.live.is_started:
            display.stop()
