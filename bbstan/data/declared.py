"""The declarations of a Stan data block, in a form that does not depend on the front end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

NEWLY_RESERVED = frozenset(
    {"array", "jacobian", "lower", "multiplier", "offset", "profile", "target", "tuple", "upper"}
)
"""Reserved words that old programs use as names. Upgrading renames `offset` to `offset_`; the data keep `offset`."""


@dataclass(frozen=True)
class Expression:
    """A size or a bound, such as `N`, `K - 1` or `max(t)`."""

    text: str
    names: frozenset[str]
    """The variables that it reads."""
    evaluate: Callable[[Mapping[str, Any]], Any]
    """Its value given those variables, or None if only Stan can compute it."""


@dataclass(frozen=True)
class DataVariable:
    """One declaration of the data block."""

    name: str
    scalar: Literal["int", "real", "complex", "tuple"]
    kind: str
    """Stan's name for the type inside any array: `int`, `vector`, `simplex`, `cov_matrix`, ..."""
    shape: tuple[Expression, ...]
    """Array sizes, then the vector or matrix sizes. `cov_matrix[K]` has two."""
    lower: Expression | None
    upper: Expression | None
    text: str
    """The declaration as written."""
    source_location: str
    """The declaration's location, such as `model.stan, line 3`."""

    @property
    def data_name(self) -> str:
        """The name in the user's data, which differs from `name` only if upgrading renamed the variable."""
        return self.name[:-1] if self.name.endswith("_") and self.name[:-1] in NEWLY_RESERVED else self.name
