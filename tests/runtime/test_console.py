"""Progress bars on a terminal."""

import io
import sys
import threading

from rich.progress import Progress

from bbstan.runtime import console


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_nested_phases_share_one_display_that_starts_after_the_delay(monkeypatch):
    terminal, started, start_display = Terminal(), threading.Event(), Progress.start
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(Progress, "start", lambda display: (start_display(display), started.set()))

    monkeypatch.setattr(console, "DISPLAY_DELAY_SECONDS", 3600)
    with console.show_progress("short phase"):
        pass
    assert not terminal.getvalue()

    monkeypatch.setattr(console, "DISPLAY_DELAY_SECONDS", 0)
    with console.show_progress("outer [phase]"):
        assert started.wait(60)
        with console.show_progress("inner phase", 2):
            console.log_message("a message")
    last_frame = terminal.getvalue().partition("a message")[2]
    assert "outer [phase]" in last_frame and "inner phase" in last_frame
    assert sys.stderr is terminal
