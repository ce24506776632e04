"""The command line: each command parses arguments, makes one library call and prints. Slow imports are lazy."""

import errno
import io
import os
import signal
import sys
from typing import Annotated

import typer

import bbstan
from bbstan.cli import compare_models, fits, lessons, predict, sensitivity
from bbstan.cli.arguments import flatten_arguments
from bbstan.errors import BBStanError, StorageError
from bbstan.runtime.console import log_message, use_command_line_options

app = typer.Typer(
    add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
for command in (
    lessons.reproduce,
    *fits.COMMANDS,
    predict.predict,
    compare_models.compare_models,
    *sensitivity.COMMANDS,
    lessons.demo,
):
    app.command()(flatten_arguments(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bbstan {bbstan.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Is this cheap approximation to my Stan posterior a free lunch?"""


def _run_app() -> None:
    try:
        try:
            app(prog_name="bbstan")
        finally:
            sys.stdout.flush()  # A failed flush at interpreter exit would print a traceback.
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again at exit
        if error.errno == errno.EPIPE:
            sys.exit(1)  # The reader closed the pipe, as with `| head`.
        raise StorageError(f"Cannot write the output: {error.strerror}. Make room on that disk.") from None


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape labels that the locale cannot encode, as Python does on standard error.
        sys.stdout.reconfigure(errors="backslashreplace")
    # An exception, unlike the default action, lets files and child processes be cleaned up.
    signal.signal(signal.SIGTERM, lambda signal_number, _frame: sys.exit(128 + signal_number))
    try:
        with use_command_line_options():
            _run_app()
    except BBStanError as error:
        log_message(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        log_message("Error: there is not enough memory for this run. Ask for fewer draws.")
        sys.exit(1)
    except SystemExit as exit_request:
        if exit_request.code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            log_message("Interrupted.")
        raise
