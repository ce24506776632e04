"""A term of the log density, and the group of weights that it takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bbstan.analysis.dataflow.frames import BoundExpr, Site
from bbstan.analysis.dataflow.values import CONSTANT, DATA_SUMMARY, AbstractValue, DensityCall, RowRef
from bbstan.analysis.terms.normal_form import Product, has_penalty_function
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr


class Form(Enum):
    """What a term's expression is."""

    DENSITY = auto()
    """A built-in density or cdf, perhaps vectorised or truncated."""
    CONTAINER = auto()
    """A container whose elements are summed."""
    DOT_PRODUCT = auto()
    MIXTURE = auto()
    """`log_mix` of an array with a vector for each row."""
    ROW_COUNT = auto()
    """A number of rows, as the N of `N * log(sigma)`."""
    SCALAR = auto()
    """Any other number."""
    # The last three have inner terms, in `Term.parts`.
    CALL = auto()
    """A call of one of the program's functions."""
    LP_CALL = auto()
    """A call of an `_lp` function, which adds to the target itself."""
    ACCUMULATOR = auto()
    """A variable that sums terms. It has no parts on the right of its own assignment, `total = total + ...`."""


class Role(Enum):
    CONSTANT = auto()
    """It does not depend on the parameters, or only rejects a point."""
    LIKELIHOOD = auto()
    PRIOR = auto()
    ASSUMED_PRIOR = auto()
    """Arithmetic, or a density of data, that could be likelihood. It is not weighted, and the result says so."""


@dataclass(eq=False)
class WeightGroup:
    """A contiguous range of a draw's weights: one for each row of some outcomes, or for each count or element."""

    size: Expr
    """The number of weights. It is valid in the parameters block."""
    keys: tuple[str, ...] = ()
    """The `DeclaredSizes` keys that count its rows. Empty for a scalar count."""
    variables: frozenset[str] = frozenset()
    """The data whose rows it weights."""
    shape: tuple[int, int] | None = None
    """If each element has a weight: the number of series and their length. The weights are in row-major order."""
    counts: np.ndarray | None = None
    """The number of observations that each weight stands for. None if it is 1."""
    count_variables: frozenset[str] = frozenset()
    """The data from which `counts` are computed."""
    same_rows_as: "WeightGroup | None" = None
    """The first group on the same rows: for a binomial's failures, its successes."""
    sample_index: int = 0
    """The weights of each sample have a fixed total."""
    has_fixed_row_totals: bool = False
    """True if each row is a sample of its own."""
    note: str = ""
    """For the user: what an observation is, if it is not a row."""


class Scaling(NamedTuple):
    """A multiplication or division that a statement applies to one of its terms."""

    operator: str
    operand: Expr


@dataclass(eq=False)
class Term:
    """A piece of the log density that is small enough to be all prior or all likelihood."""

    site: Site
    node: Expr
    form: Form = Form.SCALAR
    value: AbstractValue = CONSTANT
    """The value of `node`. If the term has elements, it is their value before the sum."""
    context: AbstractValue = CONSTANT
    """The dependences of its coefficients, and of the conditions under which it is added."""
    scalings: tuple[Scaling, ...] = ()
    """What its own statement applies to `node`, outermost first."""
    is_negated: bool = False
    """True if its own statement's expression negates it."""
    parent: "Term | None" = None
    """The call or accumulator of which it is a part."""
    enclosing_variates: frozenset[RowRef] = frozenset()
    """The variate of the program's own density function whose body holds this term."""
    parts: "list[Sum]" = field(default_factory=list)

    # Set by the classification.
    role: Role | None = None
    rule: str = ""
    """The name of the rule that decided `role`."""
    rows: RowRef | None = None
    """The rows that a term of the likelihood belongs to."""
    groups: tuple[WeightGroup, ...] = ()
    """The weights that `rows` selects from. A binomial that is split into trials has two groups."""
    outcomes: tuple[str, ...] = ()

    @property
    def call(self) -> ast.Call | None:
        """The call that `node` is, without any truncation."""
        if isinstance(self.node, ast.Truncated):
            return self.node.density
        return self.node if isinstance(self.node, ast.Call) else None

    @property
    def arguments(self) -> list[BoundExpr]:
        """The arguments of a call, with a density's variate first, or the operands of a product."""
        return [
            BoundExpr(child, self.site.frame)
            for child in (self.call or self.node).children
            if isinstance(child, Expr)
        ]

    @property
    def parameters(self) -> frozenset[str]:
        return self.value.parameters | self.context.parameters

    @property
    def densities(self) -> frozenset[DensityCall]:
        return self.value.densities | self.context.densities

    @property
    def reads(self) -> frozenset[RowRef]:
        return self.value.reads | self.context.reads

    @property
    def row_reads(self) -> list[RowRef]:
        """The rows that it reads, other than through summaries such as a mean."""
        return [ref for ref in self.reads if ref.axis != DATA_SUMMARY]

    @property
    def is_subtracted(self) -> bool:
        """True if an odd number of subtractions lie between it and the target."""
        is_inverted = self.is_negated != (self.site.operator == "-=")
        return is_inverted != (self.parent is not None and self.parent.is_subtracted)

    def get_scalings(self, operator: str) -> list[BoundExpr]:
        """Return its coefficients (`*`) or its divisors (`/`), including those of its parents."""
        inherited = self.parent.get_scalings(operator) if self.parent else []
        operands = [scaling.operand for scaling in self.scalings if scaling.operator == operator]
        return [*inherited, *(BoundExpr(operand, self.site.frame) for operand in operands)]

    @property
    def is_negative(self) -> bool:
        """True if its coefficient has a minus sign, as a normalising constant's does."""
        coefficient = Product(-1 if self.is_subtracted else 1)
        for factor in [*self.get_scalings("*"), *self.get_scalings("/")]:
            coefficient.multiply_by(factor)
        return coefficient.sign < 0

    @cached_property
    def product(self) -> Product:
        """The term in normal form."""
        product = Product(-1 if self.is_subtracted else 1)
        is_two_factors = self.form is Form.DOT_PRODUCT and len(self.arguments) == 2
        factors = self.arguments if is_two_factors else [BoundExpr(self.node, self.site.frame)]
        for factor in [*self.get_scalings("*"), *factors]:
            product.multiply_by(factor)
        product.parameter_factors += [
            divisor for divisor in self.get_scalings("/") if divisor.value.parameters
        ]
        product.repetitions = [
            (BoundExpr(loop.low, frame), BoundExpr(loop.high, frame))
            for loop, frame in self.site.loops
            if isinstance(loop, ast.For) and loop.symbol not in loop.body.symbols
        ]
        return product

    @property
    def is_penalty(self) -> bool:
        """True if it squares parameters or takes their norm, as a hand-written normal or Laplace prior does."""
        factors = [*self.product.parameter_factors, BoundExpr(self.node, self.site.frame)]
        return not self.value.densities and any(map(has_penalty_function, factors))

    @property
    def binomial_arguments(self) -> list[BoundExpr]:
        """The successes and the trials of an untruncated binomial density. Empty for any other term."""
        if self.form is not Form.DENSITY or isinstance(self.node, ast.Truncated):
            return []
        is_binomial = any(
            item.family.startswith("binomial") and not item.is_cdf for item in self.value.densities
        )
        return self.arguments[:2] if is_binomial else []

    @property
    def is_multinomial(self) -> bool:
        return self.form is Form.DENSITY and any(
            family.startswith("multinomial") for family in self.value.families
        )

    def iter_leaves(self) -> Iterator["Term"]:
        if self.form not in (Form.CALL, Form.LP_CALL, Form.ACCUMULATOR):
            yield self
        yield from iter_leaves(self.parts)


class Sum(NamedTuple):
    """The terms of one statement."""

    site: Site
    terms: list[Term]


def iter_leaves(sums: Iterable[Sum]) -> Iterator[Term]:
    """Iterate over the innermost terms of these sums."""
    return (leaf for _, terms in sums for term in terms for leaf in term.iter_leaves())
