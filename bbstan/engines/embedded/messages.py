"""Classification of stanli's messages: an error in the user's program or data, or a limit of stanli."""

import re

from bbstan.engines.protocol import UnsupportedProgramError
from bbstan.errors import DataError

_ERROR_ON_ANY_ENGINE = re.compile(
    r"MIR check|out of bounds|must match in size|dimension mismatch|, but (must|should)|division by zero"
    r"|is not (a valid|symmetric|positive definite)"
)
_INTERNAL_MESSAGE = re.compile(r"stanli|(portable )?mir\b|data\b", re.IGNORECASE)
_TRANSFORMED_DATA_PREFIXES = ("stanli prepare_data", "stanli MIR check")


def summarize_message(message: str) -> str:
    """Return the first line of one of stanli's messages, without the name of its internal stage."""
    line = message.strip().partition("\n")[0].partition(" | in: ")[0]
    return re.sub(r"stanli (compile|prepare_data|write_array|MIR check): ", "", line)[:300]


def classify_load_error(
    message: str, program_name: str, can_reject: bool, has_parameter_branches: bool
) -> DataError | UnsupportedProgramError:
    """Return `DataError` for an error that CmdStan would give too, so that the user waits for no download.

    stanli evaluates the constant parts of every branch on parameters at loading. An error there may never be met.
    """
    summary = summarize_message(message)
    if "malformed sized declaration type" in message:
        return UnsupportedProgramError("it lacks one of the declared types")
    if has_parameter_branches and not message.startswith(_TRANSFORMED_DATA_PREFIXES):
        return UnsupportedProgramError(summary)
    if _ERROR_ON_ANY_ENGINE.search(message) or (can_reject and not _INTERNAL_MESSAGE.match(message)):
        return DataError(
            f"Stan rejected the data of {program_name}: {summary}. Check the data against the program."
        )
    return UnsupportedProgramError(summary)


def format_warning(warning: str, program_name: str) -> str:
    """Return a warning in one line. Raise `UnsupportedProgramError` if it says that outputs would be omitted."""
    if match := re.search(r"every probe point \((.*)\), so", warning, re.DOTALL):
        raise UnsupportedProgramError(f"it cannot compute the outputs: {summarize_message(match[1])}")
    if match := re.search(r"far slower: (.*)\. Please report", warning, re.DOTALL):
        return f"The embedded engine has only a slow way to run part of {program_name}: {summarize_message(match[1])}."
    return f"The embedded engine warns of {program_name}: {summarize_message(warning)}" if warning else ""


def is_about_slow_outputs(warning: str) -> bool:
    """Such a warning is shown only if the outputs then take long."""
    return bool(
        re.search(r"slow way to run part of .*: (generated quantities|transformed parameters)", warning)
    )
