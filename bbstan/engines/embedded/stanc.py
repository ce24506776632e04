"""Stan text to unoptimised MIR, with the stanc inside stanli.

stanli runs stanc at `--O1`, whose inliner and data-flow passes change the meaning of some valid programs. It has no
option for `--O0`, but it skips all optimisation if any function exceeds a budget of nested statements. So every
program gets one unused function that exceeds the budget. That is also faster than optimising.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from tempfile import TemporaryFile
from typing import IO

import stanli

from bbstan.engines.embedded import library, mir  # noqa: F401 (importing `library` checks stanli's version)
from bbstan.engines.embedded.messages import summarize_message
from bbstan.engines.embedded.mir_codec import decode_program
from bbstan.engines.protocol import InvalidProgramError, UnsupportedProgramError

os.environ.pop("STANLI_NO_O1_FALLBACK", None)

_END_MARKER = "bb_end_of_padding"
_PADDING = f"void bb_padding() {{ {'while (1) ' * 142}; }} void {_END_MARKER}() {{ ; }}"
"""A statement costs its depth plus 1. These cost 20,592, and the budget is 20,000."""
_NOTICE_PREFIX = b"stanli compiler: skipped O1"
_STDERR = 2
_stderr_lock = threading.Lock()


def translate_program(text: str) -> mir.Program:
    """Return a new tree, which the caller may modify."""
    return decode_program(run_stanc(text), first_function=_END_MARKER)


@lru_cache(maxsize=64)
def run_stanc(text: str) -> str:
    """Return the encoded MIR. It takes about a millisecond, so it validates programs for both engines."""
    try:
        with _suppress_notice():
            return _call_stanc(_insert_padding(text))
    except InvalidProgramError:
        _call_stanc(text)  # raises the same error, with the user's own columns and source lines
        raise UnsupportedProgramError(
            f"the program uses the reserved name bb_padding or {_END_MARKER}"
        ) from None


def _call_stanc(text: str) -> str:
    try:
        return str(stanli.stan_to_mir(text))
    except RuntimeError as error:
        # On Windows stanc is a separate process, which reads a temporary file.
        message = re.sub(r"'[^\n]*model\.stan'", "'string'", str(error).removeprefix("stanc failed:"))
        if match := re.search(r"^(Syntax|Semantic) error.*", message, re.MULTILINE | re.DOTALL):
            raise InvalidProgramError(match[0]) from None
        raise UnsupportedProgramError(summarize_message(message)) from None


def _insert_padding(text: str) -> str:
    """The functions block can only be the first, so the first token shows whether the program has one."""
    remainder = _skip_comments(text)
    if remainder.startswith("functions"):
        return (
            f"functions {{ {_PADDING} {_skip_comments(remainder.removeprefix('functions')).removeprefix('{')}"
        )
    return f"functions {{ {_PADDING} }} {remainder}"


def _skip_comments(text: str) -> str:
    while (text := text.lstrip()).startswith(("//", "/*")):
        text = text[2:].partition("\n" if text.startswith("//") else "*/")[2]
    return text


@contextmanager
def _suppress_notice() -> Iterator[None]:
    """stanc reports the skipped optimisation on file descriptor 2. Output of other threads is passed on."""
    with _stderr_lock, ExitStack() as stack:
        with suppress(OSError):  # with no stderr or no temporary directory, there is nothing to redirect
            capture = stack.enter_context(TemporaryFile(buffering=0))
            stack.callback(_restore_stderr, os.dup(_STDERR), capture)
            os.dup2(capture.fileno(), _STDERR)
        yield


def _restore_stderr(original: int, capture: IO[bytes]) -> None:
    os.dup2(original, _STDERR)
    os.close(original)
    capture.seek(0)
    for line in capture.read().splitlines(keepends=True):
        before_notice = line.partition(_NOTICE_PREFIX)[0]
        os.write(_STDERR, before_notice)
