"""Errors for programs that cannot be weighted. Each quotes the statement at fault and names the remedy."""

from collections.abc import Iterable

from bbstan.errors import AmbiguousObservationError, WeightingError
from bbstan.frontend import Program
from bbstan.frontend.ast import Node
from bbstan.runtime import formatting

DEFAULT_ADVICE = (
    "If the observed data were misidentified, name them with `outcome=` (`--outcome`). Otherwise write the weights "
    "into the program as a data vector and name it with `weight_variable=` (`--weight-variable`), or use `sample`."
)
JOINT_TERM_ADVICE = (
    "Weighting needs a likelihood that is a sum over rows. Write it as one term for each row, or write "
    "the weights into the program as a data vector and name it with `weight_variable=` (`--weight-variable`). "
    "If other data are the observations, name them with `outcome=` (`--outcome`). Otherwise use `sample`."
)
PRIOR_ADVICE = (
    "If it is a prior, write it as a density of the parameters, as in `rate ~ exponential(2);`. Or weight the rows "
    "yourself, and name the weights with `weight_variable=` (`--weight-variable`)."
)
UNIT_ADVICE = (
    'If a row stands for that many observations, as in a frequency table, give `unit="count"` (`--unit count`). '
    'If each row is one observation with a survey or other weight, give `unit="row"` (`--unit row`).'
)
_MAX_QUOTE_LENGTH = 240


class JointTermError(WeightingError):
    """The program's text does not tie a term to one row of a table. The data's indices may still define units."""


class UnequalTablesError(AmbiguousObservationError, JointTermError):
    """The outcomes are declared with different sizes, and the program's text does not relate their rows."""


def format_names(names: Iterable[str]) -> str:
    """Return variable names in backticks, sorted and joined for a message."""
    return formatting.join_with_and([f"`{name}`" for name in sorted(names)])


def create_refusal(
    program: Program,
    node: Node,
    cause: str,
    advice: str = DEFAULT_ADVICE,
    error_type: type[WeightingError] = WeightingError,
) -> WeightingError:
    quote = program.quote_node(node)
    if len(quote) > _MAX_QUOTE_LENGTH:
        quote = quote[:_MAX_QUOTE_LENGTH] + " ..."
    return error_type(f"{program.locate_node(node)}: {cause}\n    {quote}\n{advice}")
