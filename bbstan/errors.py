"""Exception types. Catch the most specific one: `BBStanError` is for the outermost handler."""


class BBStanError(Exception):
    """An error that the user can correct. The message names the cause, the location and the next step."""


class ArgumentError(BBStanError):
    """An argument or command-line option has an invalid type or value."""


class DataError(BBStanError):
    """The data cannot be read, or do not match the program's declarations."""


class ProgramError(BBStanError):
    """The Stan program cannot be read, or is not valid Stan."""


class UnsupportedModelError(BBStanError):
    """The program is valid, but the requested method does not apply to it."""


class WeightingError(UnsupportedModelError):
    """The likelihood cannot be split into one term for each observation."""


class AmbiguousObservationError(WeightingError):
    """The program and data allow several definitions of an observation. The message names the option."""


class EngineError(BBStanError):
    """Stan or its toolchain failed to load, compile or evaluate a program."""


class ConvergenceError(BBStanError):
    """An optimiser, sampler or quadrature rule failed its convergence test."""


class LimitExceededError(BBStanError):
    """An input exceeds a documented limit of size or nesting."""


class StorageError(BBStanError):
    """A result or report cannot be written, or a saved result cannot be read."""


class MissingDependencyError(BBStanError):
    """An optional dependency is not installed."""


OPTIONAL_STEP_ERRORS = (
    UnsupportedModelError,
    ProgramError,
    EngineError,
    ConvergenceError,
    LimitExceededError,
)
"""What an optional step on a generated program may fail with. An error in the data or arguments must reach the user."""
