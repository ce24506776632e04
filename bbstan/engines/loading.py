"""Validation of Stan source, and the choice of the engine that loads it. No other module chooses an engine."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from bbstan.engines import get_engine
from bbstan.engines.protocol import InvalidProgramError, LoadedProgram, Transform, UnsupportedProgramError
from bbstan.errors import EngineError, ProgramError
from bbstan.frontend import Program, Source, parse
from bbstan.runtime.console import log_message, show_progress

DEFAULT_ENGINE = "embedded"
_MAX_DIAGNOSED_CHARACTERS = 100_000
_DEEP_NESTING = re.compile(r"[(\[{\s]{200}")
"""stanc can take minutes on a malformed program that is longer, or nested this deeply."""


@lru_cache(maxsize=16)
def validate_program(source: Source) -> Program:
    """Parse a program and validate it with stanc. Raise `ProgramError` with stanc's message if it is invalid."""
    try:
        program = parse(source)
    except ProgramError as parser_error:
        is_diagnosable = len(source.text) < _MAX_DIAGNOSED_CHARACTERS and not _DEEP_NESTING.search(
            source.text
        )
        if is_diagnosable and (message := _get_stanc_error(source)):
            raise ProgramError(f"{parser_error}\nStan says:\n{message}") from None
        raise
    if message := _get_stanc_error(source):
        raise ProgramError(message)
    return program


def _get_stanc_error(source: Source) -> str:
    """Return stanc's error with the user's file names and lines, or "" if it accepts the program."""
    from bbstan.engines.embedded.stanc import run_stanc

    try:
        with suppress(UnsupportedProgramError):
            run_stanc(source.text)
    except InvalidProgramError as error:
        return re.sub(
            r"'string', line (\d+)", lambda match: source.locate_line(int(match[1])), str(error)
        ).strip()
    return ""


@show_progress("loading the program")
def load_or_fall_back(
    program: Program | Source,
    data: Mapping[str, Any],
    engine: str,
    *,
    requested: str | None,
    transform: Transform | None,
    seed: int | None,
    jacobian: bool = True,
    fast: bool = False,
) -> LoadedProgram:
    """Load the program on `engine`, or on CmdStan if `engine` raises `UnsupportedProgramError`.

    `requested` is the engine that the user named, if any. It raises `EngineError` instead of falling back.
    """
    try:
        return get_engine(engine).load_program(program, data, seed, transform, jacobian, fast)
    except UnsupportedProgramError as reason:
        name = (program if isinstance(program, Source) else program.source).name
        if requested is not None:
            raise EngineError(
                f"The embedded engine cannot run {name}: {reason}. Use the cmdstan engine."
            ) from None
        log_message(f"The embedded engine cannot run {name} ({reason}), so CmdStan runs it.")
    return get_engine("cmdstan").load_program(program, data, seed, transform, jacobian, fast)
